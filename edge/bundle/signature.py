"""Signing a bundle in the OpenSSF model-signing format, with a key pair and no network.

The manifest changes on each device, as engines and verdicts are added. So the signature covers the graphs, the weights
and `signed.json`, a copy of all the rest of the manifest, which the manifest must still match. Several models
that are combined have one signature.
"""

import os
import re
from pathlib import Path
from typing import Any

from ..core.errors import HanetError, explained, first_line, listing, require
from ..core.files import sha256_file, staged_file, write_atomically
from .folder import MANIFEST, ON_THE_DEVICE, WEIGHTS, Bundle
from .formats import parse_manifest

SIGNATURE, SIGNED = "model.sig", "signed.json"
_NAMED_FILES = re.compile(r"""mismatch for '(.*?)'|files.*? model '.*?': (.*?)["']""")
_MAKE_A_KEY = "`openssl ecparam -genkey -name prime256v1 -noout -out release.key` makes one"


def _parts(bundle: Bundle) -> list[Bundle]:
    screens = (model.screen_bundle(screen) for model in bundle.models if (screen := model.manifest.screen))
    return [*bundle.models, *screens]


def _hashing(bundle: Bundle) -> Any:
    from model_signing import hashing

    unsigned = [path for part in _parts(bundle) for path in (part.path / MANIFEST, part.path / "engines")]
    hidden = bundle.path.glob("**/.*")  # Writes that are under way, and what file managers leave.
    paths = [SIGNATURE, *(path.relative_to(bundle.path) for path in (*unsigned, *hidden))]
    return hashing.Config().set_ignored_paths(paths=paths)


def is_signed(bundle: Bundle) -> bool:
    return (bundle.whole.path / SIGNATURE).exists()


def check_files(bundle: Bundle) -> None:
    for part in _parts(bundle):
        for precision in part.manifest.graphs:
            part.graph_path(precision)
        if (part.path / WEIGHTS).exists():
            part.weights_path()


def sign(bundle: Bundle, key: Path, password: str | None = None) -> None:
    (bundle := bundle.whole).require_changeable()
    require("sign")
    from model_signing import signing

    try:
        signer = signing.Config().use_elliptic_key_signer(private_key=key, password=password and os.fsencode(password))
    except TypeError as error:
        raise HanetError(f"{key}: {first_line(error)}. A key's password goes in HANET_KEY_PASSWORD") from error
    except (ValueError, AttributeError) as error:
        raise HanetError(
            f"{key} is not a private P-256, P-384 or P-521 key in PEM, or its password is wrong. {_MAKE_A_KEY}"
        ) from error
    if key.resolve().is_relative_to(bundle.path.resolve()):
        raise HanetError(f"{key} is inside the bundle, and would be copied to every device with it")
    check_files(bundle)
    for part in _parts(bundle):
        write_atomically(
            part.path / SIGNED, part.manifest.model_dump_json(indent=1, exclude=ON_THE_DEVICE).encode(), public=True
        )
    refused = explained(f"{bundle.path} cannot be signed", ValueError)
    with staged_file(bundle.path / SIGNATURE, public=True) as staged, refused:
        signer.set_hashing_config(_hashing(bundle)).sign(bundle.path, staged)


def _differences(signed: Any, found: Any, name: str = "") -> list[str]:
    if not (isinstance(signed, dict) and isinstance(found, dict)):
        return [] if signed == found else [name]
    keys = dict.fromkeys([*signed, *found])
    return [each for key in keys for each in _differences(signed.get(key), found.get(key), f"{name}.{key}".lstrip("."))]


def check_manifest(bundle: Bundle) -> None:
    """That it says what `signed.json` does. This alone needs no key, and so stops accidents alone."""
    for part in _parts(bundle):
        try:
            signed = parse_manifest(part.path / SIGNED)
        except (OSError, ValueError) as error:
            raise HanetError(f"{part.path / SIGNED} is missing or damaged, so the signature does not hold") from error
        before, now = (each.model_dump(exclude=ON_THE_DEVICE) for each in (signed, part.manifest))
        if changed := _differences(before, now):
            cure = "Roll back, or install it again" if bundle.installed else "If that is meant, run `hanet sign` again"
            raise HanetError(f"{part.path / MANIFEST} has changed since it was signed, in {listing(changed)}. {cure}")


def check_signature(bundle: Bundle, public_key: Path) -> str:
    """Returns the hash of the key's file."""
    require("sign")
    from model_signing import verifying

    bundle = bundle.whole
    try:
        verifier = verifying.Config().use_elliptic_key_verifier(public_key=public_key)
    except (ValueError, AttributeError) as error:
        advice = "`openssl ec -in release.key -pubout -out release.pub` gives a private key's"
        raise HanetError(f"{public_key} is not a public P-256, P-384 or P-521 key in PEM. {advice}") from error
    if not is_signed(bundle):
        raise HanetError(f"{bundle.path} is not signed: it has no {SIGNATURE}. `hanet sign` makes one")
    check_manifest(bundle)
    verifier.set_hashing_config(_hashing(bundle))
    try:
        verifier.verify(bundle.path, bundle.path / SIGNATURE)
    except Exception as error:  # A damaged signature fails in any of several parsers.
        if (said := str(error)).startswith("Signature mismatch"):
            files = ["".join(found) for found in _NAMED_FILES.findall(said)]
            raise HanetError(f"{bundle.path} has changed since it was signed, in {listing(files) or said}") from error
        if isinstance(error, OSError) or said.startswith("Cannot use"):
            raise HanetError(f"the signature of {bundle.path} cannot be checked: {first_line(error)}") from error
        cause = "was made with another key" if "Key mismatch" in said else "is damaged, or was not made with that key"
        raise HanetError(f"{bundle.path} is not signed by {public_key}: its {SIGNATURE} {cause}") from error
    return sha256_file(public_key)
