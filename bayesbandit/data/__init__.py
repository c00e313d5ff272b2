"""Users' arguments, labels, tables, features and logs, checked and made into arrays."""
