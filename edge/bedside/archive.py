"""Storing DICOM files in the archive that the user names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import CheckFailedError, HanetError

_TIMEOUT_S = 15


@dataclass(frozen=True)
class Archive:
    host: str
    port: int
    called: str
    calling: str

    @classmethod
    def at(cls, address: str, called: str, calling: str) -> "Archive":
        found = re.fullmatch(r"(?:\[([\da-fA-F:]+)\]|([\w.-]+)):(\d{1,5})", address.strip())
        if not found or not 0 < int(found[3]) < 65536:
            raise HanetError(f"--send is {address!r}; expected HOST:PORT, such as archive:104")
        for title in (called, calling):
            if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
                raise HanetError(f"{title!r} is not an AE title, which is up to 16 ASCII characters")
        return cls(found[1] or found[2], int(found[3]), called.strip(), calling.strip())

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def store(self, files: Sequence[Path]) -> None:
        from pydicom.filereader import read_file_meta_info
        from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
        from pynetdicom import AE
        from pynetdicom.status import code_to_category

        sender, kept = AE(self.calling), f"The files are in {files[0].parent}"
        sender.connection_timeout = sender.acse_timeout = sender.dimse_timeout = _TIMEOUT_S
        for kind in {read_file_meta_info(file).MediaStorageSOPClassUID for file in files}:
            sender.add_requested_context(kind, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
        try:
            link = sender.associate(self.host, self.port, ae_title=self.called)
        except OSError as error:
            raise CheckFailedError(f"{self} cannot be reached: {error.strerror}. {kept}") from error
        if not link.is_established:
            cause = "refused this device: check --called-ae and --calling-ae" if link.is_rejected else "does not answer"
            raise CheckFailedError(
                f"{self} {'takes none of these kinds of object' if link.rejected_contexts else cause}. {kept}"
            )
        try:
            if link.rejected_contexts:
                raise CheckFailedError(f"{self} does not take {link.rejected_contexts[0].abstract_syntax.name}. {kept}")
            for count, file in enumerate(files):
                status = link.send_c_store(file).get("Status") if link.is_established else None
                if status is None or code_to_category(status) not in ("Success", "Warning"):
                    cause = "stopped answering" if status is None else f"gave the status {status:#06x}"
                    raise CheckFailedError(f"{self} stored {count} of {len(files)} files, and then {cause}. {kept}")
        finally:
            link.release()
