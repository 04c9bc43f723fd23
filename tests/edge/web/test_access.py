import pytest
from tools import hanet

from hanet.edge import HanetError, Study
from hanet.edge.web.access import Access

TOKEN = "0123456789abcdef"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "ward.example"])
def test_serving_beyond_loopback_needs_tls_or_the_word_that_it_does_not(host):
    with pytest.raises(HanetError, match=r"needs TLS.*--no-tls"):
        Access(host, token=TOKEN)
    assert Access(host, token=TOKEN, no_tls=True).tls() is None


def test_no_tls_waives_no_token_and_no_certificate_that_was_given(tmp_path):
    command = "review", Study.create(tmp_path / "study").path.parent, "--no-tls"
    assert "needs a token" in hanet(*command, "--host", "0.0.0.0", status=2).stderr
    assert "contradicts" in hanet(*command, "--cert", "a.crt", "--key", "a.key", status=2).stderr
