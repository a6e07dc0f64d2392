"""The display of a command's result, on the command line and in a notebook."""

import html
from abc import ABC, abstractmethod

import pandas as pd

type Summary = list[str | pd.DataFrame]


class SummarizedResult(ABC):
    """The base class of results: `summary` defines both the printed and the HTML form."""

    @abstractmethod
    def summary(self) -> Summary:
        """Return lines of text and small tables."""

    def _repr_html_(self) -> str:
        return "\n".join(
            f"<p>{html.escape(item)}</p>"
            if isinstance(item, str)
            else item.to_html(index=False, float_format="{:.3g}".format)
            for item in self.summary()
        )
