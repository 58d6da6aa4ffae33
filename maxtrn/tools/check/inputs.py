"""Reads a job's config for `launch` and `check`, and sees that what it names is there. No data is tokenised.

What is missing for certain is refused, in the words that training would use. What only the ranks can see is listed as
unchecked.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from maxtrn.config.checking import bpe_size, check_settings, complete
from maxtrn.config.fields import DataSpec
from maxtrn.config.loading import find_recipe, is_foreign, load_config
from maxtrn.config.schema import SYNTHETIC, Config, DataConfig
from maxtrn.config.vendors import for_vendor
from maxtrn.errors import InputError
from maxtrn.hardware.chips import Machine
from maxtrn.pretrained.resolving import resolve
from maxtrn.registry import REWARDS, SOURCES, Rows
from maxtrn.storage import buckets, hub, s3
from maxtrn.tools.check.disks import Disks, Location
from maxtrn.tools.launch.devices import of_this_host

_STAND_IN_VOCABULARY = 32_768
_FOREIGN_SUFFIXES = (".pt", ".ckpt", ".distcp")  # Such a checkpoint in a bucket is downloaded whole to be opened.
_LEFT_BLANK = "<give "  # How another trainer's `???` starts once it is translated.


class Job(NamedTuple):
    """A job's config, as far as this machine can tell it.

    Attributes:
        config: The resolved config, for checks only: its paths may be this machine's. None if it cannot be read here.
        unchecked: A line for each input that could not be checked, with the reason.
        has_shape: False if the shape is that of a starting model that could not be opened, and not the one in `config`.
    """

    config: Config | None
    unchecked: list[str]
    has_shape: bool = True


def read_job(recipe: str, overrides: Sequence[str], disks: Disks, vendor: str | None, *, will_train: bool) -> Job:
    """Reads a config and checks its inputs.

    Args:
        recipe: The command's CONFIG.
        overrides: The command's overrides.
        disks: The files that the ranks will see.
        vendor: That of the job's accelerators, as in `Chip.vendor`, or `CPU`, if it is known.
        will_train: Whether the job is to be started. Otherwise it needs no data, but its recipe must be readable here.
    """
    reader = _Reader(disks, will_train)
    settings = reader.load(recipe, overrides)
    if settings is None:
        return Job(None, reader.unchecked)
    names_data = reader.check_data(check_settings(settings))
    config, is_open = reader.resolve(settings)
    if not is_open and hub.is_name(config.data.tokenizer):
        config = reader.with_any_vocabulary(config)  # The starting model will bring its own tokenizer.
    elif names_data or not config.model.vocab_size:
        config = reader.check_tokenizer(config)
    reader.check_chat_template(config)
    if config.train.needs.rows is Rows.PROMPTS:
        for entry in config.rl.rewards:
            reader.check_reward(entry)
    for name in config.train.eval_tasks:
        reader.check_task(name, config)
    if vendor:
        config = for_vendor(config, vendor)
    # `run.defer_init` says that the recipe's own shape is the model's.
    return Job(config, reader.unchecked, has_shape=is_open or config.run.defer_init)


def read_to_check(recipe: str, overrides: Sequence[str], machine: Machine | None) -> tuple[Config, list[str]]:
    """Returns the config that `maxtrn check` traces for `machine`, or else for this one, and what is unchecked."""
    if machine:
        disks = Disks(is_remote=True, has_other_s3_keys="AWS_ACCESS_KEY_ID" not in os.environ)
        vendor: str | None = machine.chip.vendor
    else:
        disks = Disks()
        vendor = of_this_host(os.environ)[0].vendor
    job = read_job(recipe, overrides, disks, vendor, will_train=False)
    assert job.config is not None
    stand_in = [] if job.has_shape else ["the model's shape. The recipe's own stands in for it."]
    return job.config, [*job.unchecked, *stand_in]


@dataclasses.dataclass
class _Reader:
    """Tries each input on this machine, and collects in `unchecked` those for which the result proves nothing."""

    disks: Disks
    will_train: bool
    unchecked: list[str] = dataclasses.field(default_factory=list)

    def load(self, recipe: str, overrides: Sequence[str]) -> ConfigDict | None:
        """Returns the recipe's settings, or None if only the ranks can read it or one of its imports."""
        if not self.will_train:
            return load_config(recipe, overrides)
        place = self.disks.locate(recipe)
        path = place.path or recipe
        if not os.path.isfile(os.path.expanduser(path)):
            if place.if_missing and not _is_packaged(recipe):
                self._leave(f"{recipe}, and so the whole config", place.if_missing)
                return None
            path = recipe if _is_packaged(recipe) else path
        elif place.if_present:
            self.unchecked.append(f"{recipe} is not copied to the ranks, and this machine's stands in for theirs.")
        try:
            settings = load_config(path, overrides)
        except InputError as error:
            failed = re.search(r"Cannot import (.+?): ", str(error))
            reason = failed and self._why_ranks_may_import(failed[1])
            if not (failed and reason):
                raise
            self._leave(f"run.imports={failed[1]}, and so the whole config", reason)
            return None
        for name in settings.run.imports:
            if os.path.isfile(os.path.expanduser(name)) and (reason := self.disks.locate(name).if_present):
                self._leave(f"run.imports={name}", reason)
        return settings

    def _why_ranks_may_import(self, name: str) -> str | None:
        if re.fullmatch(r"\w+(\.\w+)*", name) and not name.endswith(".py"):
            is_other = self.disks.has_other_python or not self.disks.local_cwd
            return "The ranks' Python may have that module." if is_other else None
        place = self.disks.locate(name)
        if place.path and os.path.isfile(place.path):
            return "This machine has it under another name."
        return place.if_missing

    def check_data(self, config: Config) -> bool:
        """Checks `data.train` and `data.valid`. Returns whether they name anything that a tokenizer is needed for."""
        from maxtrn.data.corpus import no_dialogues

        data = config.data
        is_blank = data.train is None or str(data.train).startswith(_LEFT_BLANK)
        if is_blank and self.will_train:
            raise InputError(
                "There is no data to train on. Set data.train=FILE, or data.train=synthetic to time it on random ids."
            )
        lacks_replies = config.train.needs.rows.is_dialogue and data.train == "stdlib"
        if lacks_replies and self.will_train:
            raise no_dialogues(config)
        train = None if is_blank or lacks_replies else data.train
        names_data = False
        for setting, spec in (("data.train", train), ("data.valid", data.valid)):
            for name in self._names(spec, setting) if spec else ():
                names_data = names_data or name != SYNTHETIC
                if name != SYNTHETIC and name not in SOURCES:
                    self._check_files(name, setting, data)
        return names_data

    def _names(self, spec: DataSpec, setting: str) -> list[str]:
        """Returns the paths, URLs and sources of a list, a mix or a blend."""
        from maxtrn.data.discovery import parse_blend

        if not (s3.is_url(spec) and self.disks.has_other_s3_keys):  # Telling a blend from a name would ask S3.
            spec = parse_blend(spec, setting)
        items = (spec,) if isinstance(spec, str) else spec
        return [item[0] if isinstance(item, tuple) else item for item in items]

    def _check_files(self, name: str, setting: str, data: DataConfig) -> None:
        from maxtrn.data import hub_datasets
        from maxtrn.data.discovery import find_files

        if hub_datasets.is_dataset(name):
            self._try(setting, name, hub_datasets.pinned, Location(name), is_on_hub=True)
        elif isinstance(url := s3.place(name, setting), s3.Url):
            self._try(setting, name, lambda _: _check_matches(url, setting), self.disks.locate(name))
        else:
            self._try(setting, name, lambda path: find_files(path, setting, data), self.disks.locate(name))

    def resolve(self, settings: ConfigDict) -> tuple[Config, bool]:
        """Returns the resolved config, and False if it has a starting model that could not be opened."""
        checked = check_settings(settings)
        name = checked.model.init_from
        # A run that has a checkpoint may go on without the models that it names, so opening those looks in `run.dir`.
        settings.run.dir = self.disks.locate(checked.run.dir).path or os.devnull
        opens_teacher = self._find_teacher(settings, checked)
        if not name:
            return resolve(settings, opens_teacher=opens_teacher).replace("run", dir=checked.run.dir), True
        place, is_on_hub = self._locate_model(name, checked)
        settings.run.defer_init = False
        opened: list[Config] = []

        def open_model(path: str) -> None:
            url = s3.place(path, "model.init_from")
            if self.will_train and isinstance(url, s3.Url) and _holds_foreign_checkpoint(url):
                self._leave(f"the shape of model.init_from={name}", "It would have to be downloaded.")
                return
            settings.model.init_from = path
            config = resolve(settings, opens_teacher=opens_teacher)
            if self.will_train:
                _check_has_weights(path, config)
            opened.append(config)

        self._try("model.init_from", name, open_model, place, is_on_hub=is_on_hub)
        if not opened:
            return complete(checked), False
        return opened[0].replace("run", dir=checked.run.dir, defer_init=checked.run.defer_init), True

    def _find_teacher(self, settings: ConfigDict, config: Config) -> bool:
        """Returns whether there is a `train.teacher` that can be opened here, and gives `settings` its path here."""
        name = config.train.teacher
        if not (name and config.train.needs.teacher):
            return False
        from maxtrn.pretrained.teaching import open_teacher

        def open_at(path: str) -> None:
            teacher = open_teacher(config.replace("train", teacher=path).replace("run", dir=settings.run.dir))
            if self.will_train and os.path.isdir(os.path.expanduser(path)) and not teacher.run:
                _ = teacher.arrays  # A folder's shape is read from `config.json` alone, and its weights may be missing.
            settings.train.teacher = path

        place, is_on_hub = self._locate_on_disk_or_hub(name, "train.teacher")
        url = s3.place(name, "train.teacher")
        if config.run.defer_init and not os.path.exists(os.path.expanduser(place.path or name)):
            place = place._replace(if_missing="run.defer_init leaves it until training starts.")
        if not self.will_train:  # The step is traced, so its shape is worth a try with this machine's keys.
            place = place._replace(path=place.path or name)
        elif place.path and isinstance(url, s3.Url) and _holds_foreign_checkpoint(url):
            place = Location(None, "It would have to be downloaded.")
        is_open = self._try("train.teacher", name, open_at, place, is_on_hub=is_on_hub)
        if not is_open:
            self.unchecked.append("the teacher's shape and tokenizer. The student's own stand in for them.")
        return is_open

    def _locate_model(self, name: str, config: Config) -> tuple[Location, bool]:
        """Returns where to try the starting model `name`, and whether that looks like a name on the Hub."""
        place, is_on_hub = self._locate_on_disk_or_hub(name, "model.init_from")
        is_here = os.path.exists(os.path.expanduser(place.path or name))
        if config.run.defer_init and (is_on_hub or not (self.will_train or is_here)):
            place = place._replace(if_missing="run.defer_init leaves it until training starts.")
        if not self.will_train:  # The step is traced, so its shape is worth a try with this machine's keys.
            return place._replace(path=place.path or name), is_on_hub
        for setting, value in (("lora.base", config.lora.base), ("data.tokenizer", config.data.tokenizer)):
            is_elsewhere = value and (os.path.isabs(value) or s3.is_url(value)) and self.disks.locate(value).if_missing
            if is_elsewhere and (is_here or is_on_hub):
                return Location(None, f"It is opened with {setting}={value}, which only the ranks see."), is_on_hub
        return place, is_on_hub

    def check_tokenizer(self, config: Config) -> Config:
        """Checks `data.tokenizer`. Returns `config` in a form that can be planned, whether or not it could be read."""
        from maxtrn.tokenizers.loading import read_tokenizer

        name = config.data.tokenizer
        if name in ("bytes", config.model.init_from, config.train.teacher) or bpe_size(name):
            return config
        place, is_on_hub = self._locate_on_disk_or_hub(name, "data.tokenizer")

        def read(path: str) -> None:
            read_tokenizer(buckets.described_copy(path, "data.tokenizer"), config.data.tokenizer_pattern)

        if self._try("data.tokenizer", name, read, place, is_on_hub=is_on_hub):
            return config.replace("data", tokenizer=place.path)
        return self.with_any_vocabulary(config)

    def with_any_vocabulary(self, config: Config) -> Config:
        """Returns `config` with a vocabulary's size, so that it can be planned without its tokenizer."""
        if config.model.vocab_size or config.data.tokenizer == "bytes":
            return config
        self._leave("the size of the vocabulary", f"{_STAND_IN_VOCABULARY:,} stands in for it.")
        return config.replace("model", vocab_size=_STAND_IN_VOCABULARY)

    def check_chat_template(self, config: Config) -> None:
        name = config.data.chat_template
        if name not in ("auto", "none"):
            from maxtrn.data.chat.replies import read_template

            s3.place(name, "data.chat_template")  # This refuses a URL that no one could read.
            self._try("data.chat_template", name, read_template, self.disks.locate(name))

    def check_task(self, name: str, config: Config) -> None:
        """Reads an entry of `train.eval_tasks`, if it is a file or a bundle."""
        from maxtrn.inference.tasks.suite import is_harness_name, open_task  # It loads JAX.
        from maxtrn.training.task_scores import task_options

        def read(path: str) -> object:
            return open_task(path, "train.eval_tasks", task_options(config))

        place = self.disks.locate(name)
        if name.lower().endswith((".yaml", ".yml")) or (
            is_harness_name(name) and not os.path.exists(place.path or name)
        ):
            self._leave(f"train.eval_tasks={name}", "lm-evaluation-harness loads its data when the run starts.")
        else:
            self._try("train.eval_tasks", name, read, place)

    def check_reward(self, entry: str) -> None:
        """Checks an entry of `rl.rewards`. A function's file is run, and a model's weights are not read."""
        from maxtrn.training.rl.reward_functions import RewardFunction, find_function, is_in_module

        def find(name: str) -> None:
            if function := find_function(name):
                RewardFunction(entry, function)  # This refuses one that cannot be called by keyword.
            else:
                from maxtrn.training.rl.reward_model import open_reward_model  # It loads JAX.

                open_reward_model(name)

        file, _, function_name = entry.rpartition(":")
        if entry in REWARDS:
            find(entry)
        elif file.endswith(".py"):
            try:
                self._try("rl.rewards", file, lambda path: find(f"{path}:{function_name}"), self.disks.locate(file))
            except InputError as error:
                # The file's own code may need a package, a key or a device that only the ranks have.
                is_elsewhere = self.disks.is_remote or self.disks.has_other_python
                if not (is_elsewhere and error.__cause__) or isinstance(error.__cause__, SyntaxError):
                    raise
                self._leave(f"rl.rewards={entry}", f"It does not run on this machine: {error}")
        elif is_in_module(entry):
            self._try("rl.rewards", entry, find, Location(entry, self._why_ranks_may_import(file)))
        else:
            place, is_on_hub = self._locate_on_disk_or_hub(entry, "rl.rewards")
            self._try("rl.rewards", entry, find, place, is_on_hub=is_on_hub)

    def _locate_on_disk_or_hub(self, name: str, setting: str) -> tuple[Location, bool]:
        """Returns where to try a model or a tokenizer, and whether its name looks like one on the Hub."""
        s3.place(name, setting)  # This refuses a URL that no one could read.
        place = self.disks.locate(name)
        if not hub.is_name(name) or os.path.exists(place.path or name):
            return place, False
        owner, slash, repository = name.partition("/")
        is_file = repository.endswith((".json", ".model", ".tiktoken", ".pkl", ".txt"))
        return Location(name, place.if_missing), bool(slash) and not (is_file or os.path.isdir(owner))

    def _try(
        self, setting: str, name: str, read: Callable[[str], object], place: Location, *, is_on_hub: bool = False
    ) -> bool:
        """Calls `read` on `place`, which is that of `setting=name`. Returns whether it worked.

        Its error is raised if the ranks would have the same.
        """
        if place.path is None:
            self._leave(f"{setting}={name}", place.if_missing)
            return False
        try:
            read(place.path)
        except (InputError, hub.UnreachableError) as error:
            reason = place.if_missing or (self._why_ranks_may_download(setting, error) if is_on_hub else None)
            if not reason:
                raise
            self._leave(f"{setting}={name}", reason)
            return False
        if place.if_present:
            self._leave(f"{setting}={name}", place.if_present)
        return True

    def _why_ranks_may_download(self, setting: str, error: Exception) -> str | None:
        """Says why other machines may get from the Hub what this one did not, going by the words of `storage.hub`."""
        message = str(error)
        if not self.disks.is_remote:
            return None
        if "could not be downloaded" in message:
            return "The Hub cannot be reached from here."
        # A model that is not to be had here has `run.defer_init` to say so.
        is_forbidden = setting not in ("model.init_from", "train.teacher") and "403 Forbidden" in str(error.__context__)
        may_be_private = "the Hub has no such" in message and (is_forbidden or self.disks.has_other_hub_token)
        if may_be_private or " is gated." in message:
            return "The Hub does not give it to this machine, so the ranks need an HF_TOKEN or a cache that has it."
        return None

    def _leave(self, what: str, reason: str | None) -> None:
        self.unchecked.append(f"{what}. {reason}")


def _is_packaged(recipe: str) -> bool:
    try:
        return not is_foreign(recipe) and bool(find_recipe(recipe))
    except InputError:
        return False


def _check_matches(url: s3.Url, setting: str) -> None:
    """Refuses a URL of data that matches nothing. It lists the bucket, and downloads nothing."""
    if not buckets.matches(url):
        raise InputError(f"{setting}={url} matches no object. Check the URL; `aws s3 ls` shows what is there.")


def _holds_foreign_checkpoint(url: s3.Url) -> bool:
    names = [entry.url.name for entries in buckets.matches(url).values() for entry in entries]
    return any(name.endswith(_FOREIGN_SUFFIXES) for name in names)


def _check_has_weights(path: str, config: Config) -> None:
    """Refuses a local Hugging Face folder whose weights are missing. Its shape was read from `config.json` alone."""
    from maxtrn.pretrained.description import describe_recipe
    from maxtrn.pretrained.hugging_face.model import HuggingFaceModel
    from maxtrn.pretrained.opening import open_model

    if os.path.isfile(os.path.join(os.path.expanduser(path), "config.json")):
        source = open_model(path, config.lora.base, describe_recipe(config))
        if isinstance(source, HuggingFaceModel):
            _ = source.files
