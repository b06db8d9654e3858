"""The pydantic models, apart from the other bodies so that only their workload imports pydantic."""

from pydantic import BaseModel


class RowModel(BaseModel):
    id: int
    name: str
    score: float
    active: bool


class TableModel(BaseModel):
    rows: list[RowModel]


async def models(rows: list[RowModel]) -> TableModel:
    """Take rows and give them back."""
    return TableModel(rows=rows)
