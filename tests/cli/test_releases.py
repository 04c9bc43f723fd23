import json
import os
import re
import shutil
from functools import reduce
from pathlib import Path

import pytest
from tools import hanet, hanet_events, hanet_json, snapshot

from hanet.edge import Bundle, FrameScorer, HanetError, Monitor, Policy, Source
from hanet.edge.bundle.signature import check_signature
from hanet.release import self_test


@pytest.fixture(scope="module")
def release(once, calibrated, student, sets, keys):
    """Tuned, with a screen, signed, and then verified as on a device."""

    def make(folder):
        hanet("tune", shutil.copytree(calibrated.path, folder), sets["tune"], "--sensitivity", 0.99)
        bundle = Bundle(folder)
        bundle.store_screen(student, "fp32", False, cut=0, threshold=bundle.threshold, used=student.manifest.trained)
        hanet("sign", folder, "--key", keys / "release.key")
        hanet("verify", folder, sets["verify"], "--precision", "fp32")

    return once("release", make)


@pytest.fixture
def signed(release, tmp_path):
    return shutil.copytree(release, tmp_path / "signed")


def edit(bundle, **changes):
    manifest = json.loads((bundle / "manifest.json").read_text())
    for place, value in changes.items():
        *path, last = (int(step) if step.isdecimal() else step for step in place.split("__"))
        reduce(lambda inner, step: inner[step], path, manifest)[last] = value
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def test_a_signature_outlasts_the_devices_own_work_and_is_the_standard_one(signed, keys, video, tmp_path):
    import model_signing

    strict = "--trust", keys / "release.pub", "--require-verified"
    start = hanet_events("scan", signed, video, "--out", tmp_path / "study", *strict)[0]
    assert (start["warnings"], len(start["hashes"]["signer"])) == (["synthetic model", "synthetic recording"], 64)
    model_signing.verifying.Config().use_elliptic_key_verifier(public_key=keys / "release.pub").verify(
        signed, signed / "model.sig"
    )
    for options, cause in (
        (("--trust", keys / "other.pub"), "made with another key"),
        (("--trust", keys / "release.key"), "is not a public"),
        (("--trust", keys / "release.pub", "--threshold", 0.999), "the signed threshold"),
        (("--require-verified", "--precision", "int8"), "is unverified"),
        (("--require-verified", "--crop", "0,0,90,90"), "another --crop"),
    ):
        assert cause in hanet("stream", signed, video, "--out", tmp_path / "no", *options, status=2).stderr
    assert not (tmp_path / "no").exists()
    assert "is not a private" in hanet("sign", signed, "--key", keys / "release.pub", status=2).stderr


def test_a_changed_byte_in_any_signed_file_is_refused_by_name(signed, keys):
    files = [path for path in snapshot(signed) if path.name != "manifest.json" and path.parent.name != "engines"]
    assert len(files) == 8
    for path in files:
        whole = path.read_bytes()
        at = whole.index(b'"sig":') + 20 if path.name == "model.sig" else len(whole) // 2
        for changed in (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], None):
            path.write_bytes(changed) if changed else path.unlink()
            with pytest.raises(HanetError, match=f"{path.name}{'|manifest.json' * (path.name == 'signed.json')}"):
                check_signature(Bundle(signed), keys / "release.pub")
        path.write_bytes(whole)
    assert check_signature(Bundle(signed), keys / "release.pub")


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("threshold__value", 0.999),
        ("threshold__alarm", {"needed": 9, "window": 9, "at_once": 1, "fps": 2}),
        ("preprocessing__mask_diameter", 30),
        ("classes__flagged", ["normal"]),
        ("screen__cut", 1.0),
        ("profiles", {}),
    ],
)
def test_an_edit_of_what_decides_a_flag_is_refused_by_name(place, value, signed, keys):
    edit(signed, **{place: value})
    with pytest.raises(HanetError, match=f"changed since it was signed, in {place.replace('__', '.')}"):
        FrameScorer(Bundle(signed), policy=Policy(keys / "release.pub"))


@pytest.mark.parametrize(
    "changes",
    [
        {"threshold__value": 0.999, "verdicts__0__threshold": 0.999},
        {"threshold__value": 0.999, "verdicts__0__threshold": 0.999, "verdicts__0__seal": None},
        {"preprocessing__mask_diameter": 30},
        {"verdicts__0__specificity": 0},
        {"threshold__alarm": {"needed": 9, "window": 9, "at_once": 1, "fps": 2}},
    ],
)
def test_a_verdict_does_not_survive_an_edit_of_what_it_judged(changes, signed):
    edit(signed, **changes)
    with pytest.raises(HanetError, match="--require-verified"):
        FrameScorer(Bundle(signed), policy=Policy(require_verified=True))
    with FrameScorer(Bundle(signed)) as scorer:
        assert "unverified" in scorer.warnings


def test_install_switches_a_run_keeps_its_release_and_rollback_returns(
    signed, float_bundle, keys, sets, video, tmp_path
):
    into, trust = tmp_path / "device", ("--trust", keys / "release.pub")
    first = hanet_json(
        "install", signed, "--into", into, *trust, "--require-verified", "--verify", sets["verify"], "--precision=fp32"
    )
    assert "none to go back to" in hanet("rollback", into, status=2).stderr
    assert "is not signed" in hanet("install", float_bundle.path, "--into", into, status=2).stderr  # It keeps the key.
    hanet("sign", float_bundle.path, "--key", keys / "release.key")
    before = snapshot(into)
    assert "is unverified" in hanet("install", float_bundle.path, "--into", into, "--require-verified", status=1).stderr
    assert re.search(
        "add --verify DATA.* or --unverified", hanet("install", float_bundle.path, "--into", into, status=1).stderr
    )
    assert snapshot(into) == before
    with Monitor(running := Bundle(into / "current"), Source(video), tmp_path / "study", realtime=False) as monitor:
        assert hanet_json("install", float_bundle.path, "--into", into, "--unverified")["previous"] == first["release"]
        assert (running.path.name, Bundle(into).threshold, list(monitor.events())[-1].complete) == (
            first["release"],
            0.5,
            True,
        )
    assert hanet_json("rollback", into).items() >= {"release": first["release"], "standing": "verified"}.items()
    assert Bundle(into).threshold == running.threshold
    written = hanet_json("info", into)["history"]
    (into / "history.json").unlink()  # An earlier hanet-edge wrote none.
    for history in (written, hanet_json("info", into)["history"]):
        steps = [(each["action"], each["release"][:4]) for each in history]
        assert steps == [("install", "0001"), ("install", "0002"), ("rollback", "0001")]
        assert [each["time"] for each in history] == sorted(each["time"] for each in history)


def test_an_engine_that_fails_its_self_test_is_not_installed(float_bundle, tmp_path, monkeypatch):
    submit = self_test.Worker.submit

    def wrong(self, frames, timeout):
        (prediction := submit(self, frames, timeout)()).logits[:, 1] += 1
        return lambda: prediction

    monkeypatch.setattr(self_test.Worker, "submit", wrong)
    assert (
        "failed its self-test"
        in hanet("install", float_bundle.path, "--into", tmp_path / "device", "--unverified", status=1).stderr
    )
    assert not snapshot(tmp_path / "device")


def test_a_power_cut_at_any_step_of_install_leaves_a_release_that_runs(float_bundle, keys, tmp_path, monkeypatch):
    """What a killed process leaves is what the disk holds at that moment, so it is copied before each change to it."""
    into, cuts = tmp_path / "device", []
    hanet("sign", float_bundle.path, "--key", keys / "release.key")
    hanet("install", float_bundle.path, "--into", into, "--trust", keys / "release.pub", "--unverified")

    def copying_first(change):
        def changed(*arguments, **options):
            cuts.append(shutil.copytree(into, tmp_path / str(len(cuts)), symlinks=True, copy_function=os.link))
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for owner, name in ((Path, "replace"), (Path, "symlink_to"), (shutil, "copyfile")):
            patch.setattr(owner, name, copying_first(getattr(owner, name)))
        hanet("install", float_bundle.path, "--into", into, "--unverified")
    switched = cuts.pop()  # The history alone is written after the switch.
    assert [each["release"][:4] for each in hanet_json("info", switched)["history"]] == ["0001", "0002"]
    assert len(cuts) > 12
    for cut in cuts:
        with FrameScorer(bundle := Bundle(cut), policy=Policy(keys / "release.pub")):
            assert bundle.path.name.startswith("0001-")
    for cut in (cuts[2], cuts[-1]):
        assert hanet_json("install", float_bundle.path, "--into", cut, "--unverified")["previous"].startswith("0001-")
        assert [each["action"] for each in hanet_json("info", cut)["history"]] == ["install", "install"]
        assert not list(cut.glob("**/*.partial"))
