"""Finding the base model of an adapter that was named in a model's place."""

from dataclasses import replace
from pathlib import Path

from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import ADAPTER_CONFIG, CONFIG, find_folder, read_json
from riffle8.checkpoints.hub import Snapshot
from riffle8.checkpoints.source import Source

TOKENIZER_CONFIG = "tokenizer_config.json"  # an adapter may bring a tokenizer of its own
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def find_model(source: Source, *, weights: bool = True) -> tuple[Source, Path, Path | None]:
    """The model's source and folder, and the folder of the adapter if `source` is one."""
    try:
        return source, find_folder(source, weights=weights), None
    except CheckpointError:
        if (adapter := _find_adapter(source)) is None:
            raise
    name = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise CheckpointError(f"{adapter / ADAPTER_CONFIG} gives no base_model_name_or_path")
    if not (adapter / _ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(f"{adapter / _ADAPTER_WEIGHTS} is missing")
    base = replace(source, name=name, revision=None, subfolder="")  # those two were the adapter's
    try:
        return base, find_folder(base, weights=weights), adapter
    except CheckpointError as error:
        raise CheckpointError(f"{source} is an adapter, and its base model: {error}") from error


def check_task(adapter: Path, model: object) -> None:
    """The head that such an adapter has trained would find no place, and be dropped."""
    task = read_json(adapter / ADAPTER_CONFIG).get("task_type")
    if (wanted := _TASK_CLASSES.get(str(task))) and not type(model).__name__.endswith(wanted):
        raise CheckpointError(
            f"{adapter} is an adapter for {task}, but its base model is a {type(model).__name__}; "
            f"load that with AutoModel{wanted} and a Riffle8Config, then the adapter with "
            "peft.PeftModel.from_pretrained"
        )


def _find_adapter(source: Source) -> Path | None:
    if source.is_local:
        folder = Path(source.name, source.subfolder).expanduser()
    else:
        try:
            snapshot = Snapshot.holding(source, ADAPTER_CONFIG)
        except CheckpointError:  # the caller tells why the model's own files are not there
            return None
        folder = snapshot.folder
        if not (folder / CONFIG).is_file():
            for file in (_ADAPTER_WEIGHTS, TOKENIZER_CONFIG):
                snapshot.fetch_if_present(file)
    is_adapter = (folder / ADAPTER_CONFIG).is_file() and not (folder / CONFIG).is_file()
    return folder if is_adapter else None
