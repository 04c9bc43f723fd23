"""Storing DICOM files in the archive that the user names."""

import logging
import re
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import CheckFailedError, HanetError
from ..core.network import is_loopback, tls_context

_TIMEOUT_S = 15


def _status(answer: Any) -> str:
    from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS

    meaning = STORAGE_SERVICE_CLASS_STATUS.get(answer.Status, ("", ""))[1]
    said = ": ".join(filter(None, (meaning, answer.get("ErrorComment"))))
    return f"the status {answer.Status:#06x}" + (f" ({said})" if said else "")


class Archive:
    def __init__(self, address: str, called: str, calling: str, pems: Sequence[Path | None], no_tls: bool) -> None:
        """`pems` are --cert, --key and --ca. TLS checks the archive's certificate and name."""
        found = re.fullmatch(r"(?:\[([\da-fA-F:]+)\]|([\w.-]+)):(\d{1,5})", address.strip())
        if not found or not 0 < int(found[3]) < 65536:
            raise HanetError(f"--send is {address!r}; expected HOST:PORT, such as archive:104")
        for title in (called, calling):
            if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
                raise HanetError(f"{title!r} is not an AE title, which is up to 16 ASCII characters")
        if no_tls and any(pems):
            raise HanetError("--no-tls contradicts --ca, --cert and --key: give one or the other")
        self.host, self.port = found[1] or found[2], int(found[3])
        self.called, self.calling = called.strip(), calling.strip()
        plain = no_tls or (not any(pems) and is_loopback(self.host))  # An archive on this device needs no TLS.
        self.tls = None if plain else tls_context(ssl.Purpose.SERVER_AUTH, *pems)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def _associate(self, sender: Any, kept: str) -> Any:
        errors: list[ssl.SSLError] = []

        def note(record: logging.LogRecord) -> bool:  # pynetdicom logs why TLS failed, and raises nothing.
            if isinstance(record.msg, ssl.SSLError):
                errors.append(record.msg)
            return True

        (log := logging.getLogger("pynetdicom.transport")).addFilter(note)
        try:
            link = sender.associate(
                self.host, self.port, ae_title=self.called, tls_args=self.tls and (self.tls, self.host)
            )
        except OSError as error:
            raise CheckFailedError(f"{self} cannot be reached: {error.strerror}. {kept}") from error
        finally:
            log.removeFilter(note)
        if link.is_established:
            return link
        if link.rejected_contexts:
            cause = "takes none of these kinds of object"
        elif link.is_rejected:
            cause = "refused this device: check --called-ae and --calling-ae"
        elif errors and isinstance(errors[0], ssl.SSLCertVerificationError):
            cause = (
                f"is not trusted ({errors[0].verify_message.rstrip('.')}): check its name, and give its CA with --ca"
            )
        elif self.tls:
            cause = "does not answer over TLS: it may want --cert and --key, or have no TLS, which takes --no-tls"
        else:
            cause = "does not answer"
        raise CheckFailedError(f"{self} {cause}. {kept}")

    def store(self, files: Sequence[Path], warn: Callable[[str], None]) -> None:
        """The archive gets each file of a kind that it takes, even if it does not take them all."""
        from pydicom.filereader import read_file_meta_info
        from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
        from pynetdicom import AE
        from pynetdicom.status import code_to_category

        sender, kept = AE(self.calling), f"The files are in {files[0].parent}"
        sender.connection_timeout = sender.acse_timeout = sender.dimse_timeout = _TIMEOUT_S
        kinds = {file: read_file_meta_info(file).MediaStorageSOPClassUID for file in files}
        for kind in set(kinds.values()):
            sender.add_requested_context(kind, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
        link = self._associate(sender, kept)
        try:
            refused = [context.abstract_syntax for context in link.rejected_contexts]
            taken = [file for file in files if kinds[file] not in refused]
            for count, file in enumerate(taken):
                answer: Any = link.send_c_store(file) if link.is_established else {}
                category = code_to_category(answer.Status) if "Status" in answer else None
                if category == "Warning":
                    warn(f"{self} stored {file.name} with {_status(answer)}: check it there")
                elif category != "Success":
                    cause = f"gave {_status(answer)}" if category else "stopped answering"
                    raise CheckFailedError(f"{self} stored {count} of {len(files)} files, and then {cause}. {kept}")
        finally:
            link.release()
        if refused:
            raise CheckFailedError(
                f"{self} stored {len(taken)} of {len(files)} files, and does not take {refused[0].name}. {kept}"
            )
