import pytest

from transom.errors import SetupError
from transom_router.discovery.workers_file import read_workers_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_workers_file_is_read_as_people_type_it(tmp_path, encoding):
    text = "# fleet\r\n\r\n Prefill\thost-a:8100 # rack 1\r\ndecode http://[::1]:8200/"
    (path := tmp_path / "workers").write_bytes(text.encode(encoding))
    assert read_workers_file(path) == [("prefill", "http://host-a:8100"), ("decode", "http://[::1]:8200")]


@pytest.mark.parametrize(
    "line", ["encode http://a:1", "decode", "decode a:1 b:2", "decode ftp://a", "decode a:x"]
)
def test_a_bad_line_is_named(tmp_path, line):
    (path := tmp_path / "workers").write_text(f"decode a:1\n{line}\n")
    with pytest.raises(SetupError, match="line 2"):
        read_workers_file(path)
