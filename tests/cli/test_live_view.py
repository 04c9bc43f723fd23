import io

from rich.console import Console
from tools import frame_event

from hanet.cli.live_view import LiveView
from hanet.edge import FaultEvent


def test_the_live_view_is_green_only_while_frames_are_scored():
    view = LiveView()

    def screen(*events):
        for event in events:
            view.update(event)
        console = Console(file=io.StringIO(), width=120)
        console.print(view)
        return console.file.getvalue()

    assert "no flag" not in screen()
    assert "scoring, no flag" in screen(frame_event(0, score=0.1, flagged=False))
    assert "NOT SCORED: dropped" in screen(frame_event(1, status="dropped", reason="overload"))
    faulty = screen(frame_event(2, score=0.1), FaultEvent(kind="frozen", state="began", message="frozen"))
    assert "FAULT" in faulty
    assert "no flag" not in faulty
