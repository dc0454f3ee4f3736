from colibri_py.tools.columns import columns


def test_cells_line_up_whole_and_plain(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    remark = "[bold]a :bird: " * 20 + "end"
    assert columns([["a", "1,000", remark], ["longer", "2"]], "<><") == [
        f"a       1,000  {remark}",
        "longer      2",
    ]
