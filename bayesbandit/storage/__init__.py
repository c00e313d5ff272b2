"""What outlasts a process: experiments, searches and checkpoints, and how they are recognised."""
