"""A recommender's file: a NumPy ``.npz`` archive of plain arrays, one of which is a JSON header."""

import json
import os
import zipfile
from typing import Any

import numpy as np

from fastla._atomic import replacing
from fastla._solvers.als import Settings

_FORMAT, _VERSION = "fastla.recommend", 1
_SINGLE = {
    "user_ids": "user_ids_",
    "item_ids": "item_ids_",
    "popularity": "_popularity",
    "loss_history": "loss_history_",
    "validation_history": "validation_history_",
}
_PAIRED = {
    ("user_table", "item_table"): "_tables",
    ("user_map", "item_map"): "_maps",
    ("user_feature_mean", "item_feature_mean"): "_feature_means",
    ("seen_indptr", "seen_indices"): "_seen",
}


def save(model: Any, kind: str, path: str | os.PathLike[str]) -> None:
    parameters = model.get_params() | {"dtype": np.dtype(model.dtype).name}
    if isinstance(model.random_state, np.random.RandomState):
        parameters["random_state"] = None
    header = {"format": _FORMAT, "version": _VERSION, "kind": kind, "parameters": parameters, "model": model._model}
    arrays = {"header": np.array(json.dumps(header, default=np.generic.item))}
    arrays |= {key: getattr(model, name) for key, name in _SINGLE.items()}
    for keys, name in _PAIRED.items():
        arrays |= dict(zip(keys, getattr(model, name), strict=True))
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def load(cls: Any, kind: str, path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if broken := archive.testzip():
                    raise ValueError(f"the checksum of {broken} is wrong")
                header = json.loads(_read(archive, "header").item())
                if header["format"] != _FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                if header["version"] <= _VERSION and header["kind"] == kind:
                    return _build(cls, header, archive)
        except MemoryError:
            raise
        except Exception as error:  # a damaged archive raises nearly anything
            raise ValueError(f"{path} is damaged or is not a fastla recommender: {error}.") from error
    if header["version"] > _VERSION:
        raise ValueError(f"{path} has format version {header['version']}; upgrade fastla, which reads {_VERSION}.")
    raise ValueError(f"{path} holds an {header['kind']} model; use {header['kind']}.load.")


def _read(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _build(cls: Any, header: dict[str, Any], archive: zipfile.ZipFile) -> Any:
    model = cls(**header["parameters"] | {"dtype": np.dtype(header["parameters"]["dtype"]).type})
    vars(model).update({name: _read(archive, key) for key, name in _SINGLE.items()})
    vars(model).update({name: tuple(_read(archive, key) for key in keys) for keys, name in _PAIRED.items()})
    model._model, model._grams, model.n_iter_ = header["model"], {}, len(model.loss_history_)
    if not _consistent(model):
        raise ValueError("its arrays do not fit together")
    return model


def _consistent(model: Any) -> bool:
    """Whether the kernels can trust the arrays."""
    settings, (indptr, indices), dtype = Settings(**model._model["settings"]), model._seen, model._tables[0].dtype
    sides = zip(model._ids, model._tables, model._maps, model._feature_means, strict=True)
    return (
        dtype in (np.float32, np.float64)
        and settings.n_factors >= 1
        and all(
            ids.dtype.kind in "iuU"
            and (ids[1:] > ids[:-1]).all()
            and (table.shape, table.dtype) == ((len(ids) + 1, settings.columns), dtype)
            and np.isfinite(table).all()
            and coef.shape == (len(mean) + bool(len(mean)), min(settings.columns, settings.n_factors + 1))
            for ids, table, coef, mean in sides
        )
        and (model._popularity.shape, model._popularity.dtype) == ((model._implicit * len(model._tables[1]),), dtype)
        and (indptr.shape, indptr.dtype, indices.dtype) == ((len(model._tables[0]),), np.int64, np.int32)
        and (indptr[0], (indptr[-1],)) == (0, indices.shape)
        and (np.diff(indptr) >= 0).all()
        and 0 <= indices.min(initial=0) <= indices.max(initial=0) < len(model.item_ids_)
    )
