"""The base classes of the values that tlloc returns."""

from abc import ABC, abstractmethod
from contextlib import suppress

lazy import pandas as pd
lazy from plotly.graph_objects import Figure

from tlloc.core import storage
from tlloc.core.errors import InputError
from tlloc.core.files import PathLike, write_csv, write_page
from tlloc.results.figures import embed_figures
from tlloc.results.rendering import make_figure, render_html, render_text


class Tabular(ABC):
    """A value that has a notebook and a terminal display, and converts to a table."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """Return the contents as a pandas table."""

    def to_csv(self, path: PathLike) -> None:
        """Write `to_frame()` as a CSV file in which no text can act as a spreadsheet formula."""
        write_csv(self.to_frame(), path)

    def to_html(self, path: PathLike) -> None:
        """Write the notebook display as a page that needs no network."""
        write_page(self._repr_html_(), path)

    def __repr__(self) -> str:
        return str(render_text(self))

    def _repr_html_(self) -> str:
        return str(render_html(self))


class Result(Tabular):
    """A value that can also be plotted and saved."""

    @abstractmethod
    def _get_header_labels(self) -> dict[str, str]:
        """Return the result's provenance labels, for the header of a saved file."""

    def plot(self) -> Figure:
        """Return an interactive plotly figure."""
        return make_figure(self)

    def to_html(self, path: PathLike) -> None:
        """Write the notebook display and the plot as a page that needs no network."""
        write_page(self._repr_html_() + embed_figures(self.plot()), path)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `tlloc.load` opens. An interrupted save changes nothing."""
        with suppress(InputError, MemoryError):  # such as an out-of-memory error; the computed fields are still saved
            self._compute_lazy_fields()
        storage.write(self, path, self._get_header_labels())

    def _compute_lazy_fields(self) -> None:
        """Compute all lazy fields, since a loaded result has no model."""
        return
