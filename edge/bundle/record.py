"""The base of everything that a manifest holds."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Plain data that is valid once constructed."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
