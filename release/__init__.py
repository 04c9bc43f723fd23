"""From a verified bundle to a device: the release record, the self-test, install and rollback."""

__all__: list[str] = []
