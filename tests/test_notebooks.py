"""With STORE_OUTPUTS=1, these tests also rewrite the notebooks with fresh outputs."""

import os
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore")  # Jupyter's own; the notebooks run in another process
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))

    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    was_stored = all(cell.execution_count for cell in code)
    nbclient.execute(notebook, tmp_path, timeout=900, record_timing=False, coalesce_streams=True)
    messages = [
        output for cell in code for output in cell.outputs if output.get("name") == "stderr"
    ]
    if os.environ.get("STORE_OUTPUTS"):
        for cell in code:
            cell.outputs = [output for output in cell.outputs if output not in messages]
        notebook.metadata = {
            "kernelspec": notebook.metadata.kernelspec,
            "language_info": {"name": "python"},
        }
        nbformat.write(nbformat.from_dict(notebook), path)
    else:
        assert was_stored
    assert not [message.text for message in messages if "Warning" in message.text]
