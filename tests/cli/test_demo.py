from tools import hanet_json

from hanet.cli import demo
from hanet.edge import Study


def test_the_demo_flags_its_ulcers_and_says_that_they_are_synthetic(tmp_path, monkeypatch):
    # The stream's pace is tested with a fake clock elsewhere; here it would only be 36 s of waiting.
    monitor = demo.Monitor
    monkeypatch.setattr(
        demo, "Monitor", lambda *arguments, **options: monitor(*arguments, **options | {"realtime": False})
    )
    result = hanet_json("demo", "--out", tmp_path / "demo")
    assert (result["ulcers"], result["ulcers_flagged"], result["verdict"], result["synthetic"]) == (4, 4, "pass", True)
    assert "synthetic model" in next(Study(tmp_path / "demo" / "study").events()).warnings
