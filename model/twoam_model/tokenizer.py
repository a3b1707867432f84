"""Tokenizers that a user names, as the text of a `tokenizer.json`."""

from pathlib import Path

from google.protobuf.message import DecodeError
from tokenizers import AddedToken, Tokenizer, models, normalizers

from twoam import hub
from twoam.errors import InputError

FILE = "tokenizer.json"
_BPE, _USER_DEFINED, _CONTROL = 2, 4, 3  # From SentencePiece's sentencepiece_model.proto.


def read(name: str, remedy: str) -> str:
    """`name` is a `tokenizer.json`, a folder or Hugging Face repository with one, or a SentencePiece `.model`."""
    try:
        path = Path(name) if Path(name).is_file() else hub.folder(name, [FILE]) / FILE
        if not path.is_file():
            raise InputError(f"{name} has no {FILE}")
        return _from_sentencepiece(path) if path.suffix.lower() == ".model" else path.read_text(encoding="utf-8-sig")
    except (InputError, UnicodeDecodeError, DecodeError) as error:
        raise InputError(f"the tokenizer cannot be had: {str(error).rstrip('.')}. {remedy}") from None


def _from_sentencepiece(path: Path) -> str:
    """A byte-pair model that leaves its text as it is, as Gemma's does."""
    from transformers.convert_slow_tokenizer import generate_merges, import_protobuf

    model = import_protobuf().ModelProto.FromString(path.read_bytes())
    text = model.normalizer_spec
    changes_text = text.precompiled_charsmap or text.add_dummy_prefix or text.remove_extra_whitespaces
    if model.trainer_spec.model_type != _BPE or changes_text:
        raise InputError(f"{path} is not a SentencePiece model of Gemma's kind")
    vocabulary = {piece.piece: index for index, piece in enumerate(model.pieces)}
    merges = generate_merges(vocabulary, [(piece.piece, piece.score) for piece in model.pieces])
    unknown, bytes_too = model.trainer_spec.unk_piece, model.trainer_spec.byte_fallback
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=bytes_too))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens([piece.piece for piece in model.pieces if piece.type == _CONTROL])
    tokenizer.add_tokens([AddedToken(piece.piece) for piece in model.pieces if piece.type == _USER_DEFINED])
    return tokenizer.to_str()
