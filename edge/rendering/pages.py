"""Self-contained HTML pages: every picture is inside the file, and nothing is fetched."""

import base64
import io
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def data_url(picture: bytes) -> str:
    if not picture:
        return ""
    return f"data:image/{'png' if picture[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(picture).decode()}"


def render(package: str, template: str, **values: Any) -> bytes:
    import jinja2

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, "hanet.edge.rendering")])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["data_url"] = data_url
    return environment.get_template(template).render(values).encode(errors="replace")


def new_plot(title: str, x_label: str, y_label: str) -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6.4, 4.6), dpi=110, layout="constrained").add_subplot()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    return axes


def plot_png(axes: "Axes") -> bytes:
    axes.legend(loc="lower right", fontsize=8)
    figure, picture = axes.figure, io.BytesIO()
    figure.figure.savefig(picture, format="png")
    return picture.getvalue()
