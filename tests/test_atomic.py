import pytest

from torchgauge.errors import InputError
from torchgauge.records.atomic import check_writable, write_atomically


@pytest.mark.parametrize("name", ["", "/absent/"])
@pytest.mark.parametrize("action", [check_writable, lambda path: write_atomically(path, b"{}")])
def test_the_name_of_a_folder_is_refused(tmp_path, action, name):
    with pytest.raises(InputError, match="it is a folder"):
        action(f"{tmp_path}{name}")
    assert not list(tmp_path.iterdir())
