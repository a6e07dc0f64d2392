"""The model file: one JSON object, with a format version. Reading it runs no code.

A reader ignores keys that it does not know, so an optional key needs no new version.
"""

from codecs import BOM_UTF8
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pandas as pd
from xopen import xopen

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.formats.read_errors import translate_read_errors
from ooc.formats.weights.reading import MAX_POSITION
from ooc.models.array_table import ArrayTable
from ooc.models.equation import Equation
from ooc.models.extensions import EquationExtension
from ooc.models.private_file import compute_model_digest, find_private_path, has_private_header, read_private_forms
from ooc.options.groups import FileName
from ooc.run_record import get_logger
from ooc.version import __version__

logger = get_logger(__name__)

FORMAT = "ooc-model"
VERSION = 2
_PC_DTYPE = np.dtype("<f4")
# For each column of `variants`, its type in the file and its dtype in memory.
_VARIANT_TYPES: dict[str, tuple[Any, str]] = {
    "chrom": (list[str], "str"),
    "pos": (list[Annotated[int, msgspec.Meta(ge=0, le=MAX_POSITION)]], "int64"),
    "id": (list[str], "str"),
    "effect": (list[str], "str"),
    "other": (list[str], "str"),
    "frequency": (list[Annotated[float, msgspec.Meta(ge=0, le=1)]], "float64"),
}


@dataclass(frozen=True, eq=False, repr=False)
class ModelParameters:
    """The fields of a `Model`, as a model file stores them."""

    variants: pd.DataFrame  # chrom, pos, id, effect, other, frequency
    score_weights: np.ndarray  # (variants, equations)
    pc_loadings: np.ndarray  # float32 (variants, PCs)
    pc_effects: np.ndarray  # float32 (variants, PCs): slopes of the regression of x on the PCs
    equations: tuple[Equation, ...]
    build: str | None = None
    input_paths: frozenset[Path] = frozenset()  # not saved: the training data or model file, which limit permissions
    extensions: tuple[EquationExtension, ...] = ()  # one for each equation, or none
    ploidy: int = DIPLOID  # weights apply to copies x 2 / ploidy

    def get_extensions(self) -> tuple[EquationExtension, ...]:
        """Return an extension for each equation, which may be empty."""
        return self.extensions or (EquationExtension(),) * len(self.equations)

    @property
    def private_contents(self) -> list[str]:
        """Noun phrases for the data of training samples in the model file. The list is empty for most models."""
        return list(dict.fromkeys(content for extension in self.extensions for content in extension.private_contents))

    @property
    def digest(self) -> str:
        """Ties MODEL.private to its model file."""
        gains = [extension.reliability.gains for extension in self.extensions if extension.reliability]
        return compute_model_digest(self.variants["frequency"].to_numpy(), self.score_weights, *gains)


class _Header(msgspec.Struct):
    format: str
    format_version: int
    written_by: str


class _EncodedPc(msgspec.Struct):
    """Each field holds a `_PC_DTYPE` value for each variant, in base64."""

    loadings: bytes
    effects: bytes


class _ModelFile(_Header, kw_only=True, omit_defaults=True):
    """The long lists stay encoded, so that only one at a time exists as Python objects."""

    private: str | None = None  # says what data of training samples the file holds, if any
    build: str | None
    equations: Annotated[list[Equation], msgspec.Meta(min_length=1)]
    variants: dict[str, msgspec.Raw]
    weights: list[msgspec.Raw]  # a list for each equation
    pcs: list[msgspec.Raw] = []  # `_EncodedPc`; absent in format 1
    ploidy: Annotated[int, msgspec.Meta(ge=1)] = DIPLOID
    extensions: ArrayTable | None = None  # an `EquationExtension` for each equation


def _encode_raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def write_model(model: ModelParameters, path: FileName) -> None:
    """Write `model` to `path` in the current format. Only a private model gets its private reliabilities."""
    extensions = model.extensions
    if not model.private_contents:
        extensions = tuple(msgspec.structs.replace(extension, private_reliability=None) for extension in extensions)
    table = model.variants.assign(pos=model.variants["pos"].clip(lower=0))
    content = _ModelFile(
        format=FORMAT,
        format_version=VERSION,
        written_by=f"ooc {__version__}",
        private=f"Holds {' and '.join(model.private_contents)}" if model.private_contents else None,
        build=model.build,
        equations=list(model.equations),
        variants={name: _encode_raw(table[name].tolist()) for name in _VARIANT_TYPES},
        weights=[_encode_raw(column.tolist()) for column in model.score_weights.T],
        pcs=[
            _encode_raw(_EncodedPc(loadings.astype(_PC_DTYPE).tobytes(), effects.astype(_PC_DTYPE).tobytes()))
            for loadings, effects in zip(model.pc_loadings.T, model.pc_effects.T, strict=True)
        ],
        ploidy=model.ploidy,
        extensions=ArrayTable.from_value(extensions) if extensions else None,
    )
    with xopen(path, "wb", threads=0) as stream:
        stream.write(msgspec.json.encode(content))
        stream.write(b"\n")


def _check_length(values: Any, expected_length: int) -> Any:
    """Return `values`, or raise ValueError if their length is not `expected_length`."""
    if len(values) != expected_length:
        raise ValueError("its lists differ in length")
    return values


def _decode_variants(columns: dict[str, msgspec.Raw]) -> pd.DataFrame:
    decoded: dict[str, pd.Series] = {}
    for name, (file_type, dtype) in _VARIANT_TYPES.items():
        try:
            decoded[name] = pd.Series(msgspec.json.decode(columns.get(name, b"null"), type=file_type), dtype=dtype)
        except msgspec.DecodeError as error:
            raise ValueError(f"{error}, in variants.{name}") from None
        _check_length(decoded[name], len(decoded["chrom"]))
    return pd.DataFrame(decoded, copy=False)


def _check_extensions(model: ModelParameters) -> ModelParameters:
    """Return `model`, or raise ValueError if its extensions do not fit its equations and variants."""
    for extension in _check_length(model.get_extensions(), len(model.equations)):
        if any(((part.rows < 0) | (part.rows >= len(model.variants))).any() for part in extension.scalings):
            raise ValueError("an extension refers to a variant that the model lacks")
    return model


def _attach_private_forms(model: ModelParameters, model_path: FileName) -> ModelParameters:
    """Add to `model` the reliabilities in the private file beside `model_path`, if it is there and usable."""
    forms = [extension.reliability for extension in model.extensions if not extension.private_reliability]
    if not any(form and len(form.scaling) for form in forms):
        return model
    path = find_private_path(model_path)
    consequence = "Reliabilities are coarser, and treat every sample as one without records."
    try:
        extensions = tuple(
            msgspec.structs.replace(extension, private_reliability=form)
            for extension, form in zip(model.extensions, read_private_forms(path, model.digest), strict=True)
        )
        return _check_extensions(replace(model, extensions=extensions))
    except OSError as error:
        logger.info(f"{path} is not read: {error.strerror}. {consequence}")
    except (msgspec.DecodeError, ValueError) as error:
        logger.warning(f"{path} is ignored: {error}. {consequence}")
    return model


def _decode_model(content: _ModelFile, path: FileName) -> ModelParameters:
    """Build the model that `content`, from `path`, describes. Raise ValueError if its parts are inconsistent."""
    variants = _decode_variants(content.variants)
    weights = np.empty((len(variants), len(content.equations)), order="F")
    for index, encoded in enumerate(_check_length(content.weights, len(content.equations))):
        weights[:, index] = _check_length(msgspec.json.decode(encoded, type=list[float]), len(variants))
    loadings = np.empty((len(variants), len(content.pcs)), np.float32, "F")
    effects = np.empty_like(loadings)
    for index, encoded in enumerate(content.pcs):
        pc = msgspec.json.decode(encoded, type=_EncodedPc)
        loadings[:, index] = _check_length(np.frombuffer(pc.loadings, _PC_DTYPE), len(variants))
        effects[:, index] = _check_length(np.frombuffer(pc.effects, _PC_DTYPE), len(variants))
    if not (np.isfinite(loadings).all() and np.isfinite(effects).all()):
        raise ValueError("pcs has a value that is not finite")
    for equation in content.equations:
        _check_length(equation.pc_slopes or (), len(content.pcs))
        if equation.distribution:
            _check_length(equation.distribution.log_variance_slopes, len(content.pcs))
    input_paths = frozenset([Path(path).absolute()])
    extensions = content.extensions.decode(tuple[EquationExtension, ...]) if content.extensions else ()
    equations = tuple(content.equations)
    model = ModelParameters(
        variants, weights, loadings, effects, equations, content.build, input_paths, extensions, content.ploidy
    )
    return _attach_private_forms(_check_extensions(model), path)


def read_model(path: FileName) -> ModelParameters:
    """Read the model at `path`, of any format version up to `VERSION`."""
    not_a_model = f"{path} is not a model that `ooc fit` saved. For a file of weights, use `ooc score --weights`."
    with translate_read_errors(str(path)), xopen(path, "rb", threads=0) as stream:
        # The first bytes tell, so that genotypes given by mistake are not read whole.
        text = bytearray(stream.read(4096).removeprefix(BOM_UTF8))
        if not text.lstrip().startswith(b"{"):
            raise InputError(not_a_model)
        if has_private_header(text):
            raise InputError(
                f"{path} holds only the reliabilities of a model. Give the model file, which is beside it."
            )
        while chunk := stream.read(2**24):
            text += chunk
    if FORMAT.encode() not in text:
        raise InputError(not_a_model)
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format_version <= VERSION:
            return _decode_model(msgspec.json.decode(text, type=_ModelFile), path)
    except (msgspec.DecodeError, ValueError) as error:
        raise InputError(f"{path} is a damaged model: {error}. Copy it again, or rerun `ooc fit`.") from None
    raise InputError(
        f"{path} has model format version {header.format_version}, from {header.written_by}. "
        f"ooc {__version__} reads versions up to {VERSION}: upgrade it."
    )
