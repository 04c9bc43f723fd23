"""What reading costs a physician (Vilariño, Kuncheva and Radeva, 2006), and how times are written."""

SECONDS_PER_FLAG = 2.0
MANUAL_FRAMES_PER_SECOND = 5.0


def manual_seconds(frames: int) -> float:
    return frames / MANUAL_FRAMES_PER_SECOND


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return "{} h {} min".format(*divmod(round(seconds / 60), 60))
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def clock_time(seconds: float) -> str:
    minutes, rest = divmod(round(seconds, 1), 60)
    return f"{int(minutes) // 60}:{int(minutes) % 60:02}:{rest:04.1f}"
