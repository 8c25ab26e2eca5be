import pytest

from torchgauge.errors import InputError
from torchgauge.records.atomic import check_writable, write_atomically
from torchgauge.records.base import column_names


@pytest.mark.parametrize("name", ["", "/absent/"])
@pytest.mark.parametrize("action", [check_writable, lambda path: write_atomically(path, b"{}")])
def test_the_name_of_a_folder_is_refused(tmp_path, action, name):
    with pytest.raises(InputError, match="it is a folder"):
        action(f"{tmp_path}{name}")
    assert not list(tmp_path.iterdir())


def test_a_later_workloads_axes_stand_with_the_others():
    rows = [dict.fromkeys(keys.split()) for keys in ("workload n time", "workload a b time note")]
    assert column_names(rows) == ["workload", "n", "a", "b", "time", "note"]
