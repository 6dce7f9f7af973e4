"""One PEFT LoRA adapter: the tensors in its file that PEFT would apply, and to what."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from vllm_spyre.deployment import WeightFormat
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.decoder import EMBEDDING, HEAD, Decoder
from vllm_spyre.models.loading.checkpoint import Checkpoint, published_name, some
from vllm_spyre.models.loading.stacks import STACK

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
PEFT_PREFIX = "base_model.model."
# A whole state dict also has the adapter's name in its keys.
FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
# Where transformers has had a vision model's decoder, and the rest of that model.
DECODER_HOMES = ("model.language_model.", "model.text_model.", "language_model.model.")
TOWER = (
    *("vision_tower", "vision_model", "multi_modal_projector", "connector", "image_newline"),
    *("layerwise_projectors", "spatial_projectors", "embed_vision", "audio_tower", "embed_audio"),
)
ROWS_AT_ONCE = 4096  # bounds the copies that a comparison makes


class Stamp(NamedTuple):
    """Names one version of an adapter, since a folder's files may be replaced."""

    folder: Path
    digest: str  # of its weights
    invocation: tuple[int, ...] = ()  # of an activated LoRA

    @classmethod
    def parse(cls, text: str) -> "Stamp":
        folder, _, version = text.rpartition("@")
        digest, *invocation = version.split(",")
        return cls(Path(folder), digest, tuple(map(int, invocation)))

    def __str__(self) -> str:
        return ",".join([f"{self.folder}@{self.digest}", *map(str, self.invocation)])


class Factors(NamedTuple):
    """A module's weight gains up @ down."""

    down: torch.Tensor
    up: torch.Tensor  # times the adapter's scale


def digest_of(factors: dict[str, Factors]) -> str:
    digest = hashlib.sha256()
    for module, pair in sorted(factors.items()):
        digest.update(f"{module} {len(pair.down)}".encode())
        for matrix in pair:
            digest.update(matrix.numpy().astype("<f4").tobytes())
    return digest.hexdigest()[:16]


def check_adapter_base(is_random: bool, format: WeightFormat) -> None:
    if is_random or format is not WeightFormat.PLAIN:
        base = "random weights (--load-format dummy)" if is_random else f"{format.name} weights"
        raise ConfigError(
            f"A LoRA adapter cannot be merged into {base}. Serve the unquantised checkpoint that "
            "it was trained on, or unset VLLM_SPYRE_LORA_ADAPTER."
        )


def adaptable(decoder: Decoder) -> set[str]:
    """The modules whose factors each request may choose."""
    return {*decoder.layer_linears, *decoder.outer_linears, decoder.weights[EMBEDDING].module}


class _Pair(NamedTuple):
    """The keys of a module's factors. PEFT holds an embedding's as those of its transpose."""

    a: str
    b: str
    transposed: bool


class Adapter:
    """Modules are named as in the decoder's checkpoint. Opening it reads few of its tensors."""

    def __init__(self, folder: Path, decoder: Decoder, tied: bool = False) -> None:
        """Set `tied` to merge it into a base whose head and embedding are one tensor."""
        from vllm_spyre.models.loading.lora_config import AdapterConfig  # PEFT is slow to import

        self.folder, self._decoder = folder, decoder
        model_type = None if decoder.key_prefix else decoder.config.model_type
        self._config = AdapterConfig(folder, model_type)
        self._tensors = Checkpoint(folder, names=ADAPTER_FILES)
        self.base, self.invocation = self._config.base, self._config.invocation
        self._embedding, self._head = (decoder.weights[name].module for name in (EMBEDDING, HEAD))
        self._shapes = {f"{w.module}.{w.kind}": w.shape for w in decoder.weights.values()}
        self._shapes |= decoder.stored_shapes
        self._is_tied = bool(decoder.config.tie_word_embeddings)
        keys = _keys_by_name(self._tensors.shapes)
        self._names = self._names_in_transformers(keys)
        self._pairs: dict[str, _Pair] = {}
        self._whole: dict[str, str] = {}  # the key of each parameter that it saves whole
        self._find_tensors(keys)
        if self._is_tied and self._config.ties_factors:
            self._share_factors()
        if tied:
            self._share_weights()
        self._check_shapes()
        if self.invocation:
            self._check_activation()
        self.rank = max(self._config.rank(self._names[module]) for module in self._pairs)

    @property
    def on_vocabulary(self) -> bool:
        """Whether it changes the embedding or the head, which then cannot stay tied."""
        changed = {*self._pairs, *(name.rpartition(".")[0] for name in self._whole)}
        return bool(changed & {self._embedding, self._head})

    @property
    def saves_weights(self) -> bool:
        """Whether it holds whole weights. PEFT saves an adapted embedding or head that way."""
        return bool(self._whole)

    def check_merges(self) -> None:
        if self.invocation:
            raise ConfigError(
                f"The adapter in {self.folder} is an activated LoRA, which acts only from its "
                "alora_invocation_tokens on, so VLLM_SPYRE_LORA_ADAPTER cannot merge it. Unset "
                "that, and serve it with --enable-lora and --lora-modules."
            )

    def merge(self, module: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        merged = dict(tensors)
        for kind in tensors:
            if key := self._whole.get(f"{module}.{kind}"):
                merged[kind] = self._tensors.read(key)
        if module in self._pairs:
            down, up = self._factors(module)
            merged["weight"] = torch.addmm(merged["weight"].float(), up, down)
        return merged

    def digest(self) -> str:
        """Covers everything that merging changes: the factors, and the weights saved whole."""
        digest = hashlib.sha256(digest_of({m: self._factors(m) for m in self._pairs}).encode())
        for name, key in sorted(self._whole.items()):
            digest.update(name.encode())
            for rows in self._tensors.read(key).split(ROWS_AT_ONCE):
                digest.update(rows.float().numpy().astype("<f4").tobytes())
        return digest.hexdigest()[:16]

    def read(self, dtype: str) -> dict[str, Factors]:
        """Each module's factors in fp32, for --enable-lora. They must also be finite in `dtype`."""
        if others := self._pairs.keys() - adaptable(self._decoder):
            what = "experts or their router, in " if others & self._decoder.routed_modules else ""
            raise self._only_merged(f"it adapts {what}{some(others)}")
        factors = {module: self._factors(module) for module in self._pairs}
        largest = torch.finfo(getattr(torch, dtype)).max
        for module, pair in factors.items():
            if not all(matrix.abs().max() <= largest for matrix in pair):
                raise ConfigError(
                    f"The adapter in {self.folder} is not finite as {dtype}, in {module}. Either "
                    "it is damaged, or its values need a wider --dtype."
                )
        return factors

    def check_shares(self, base: Checkpoint) -> None:
        """Requests share the base's weights, so any that it saves whole must be those."""
        tied = [f"{module}.weight" for module in (self._embedding, self._head) if self._is_tied]
        for name, key in self._whole.items():
            twins = tied if name in tied else ()
            stored = next((each for each in (name, *twins) if each in base.shapes), None)
            if not (stored and _is_copy(self._tensors.read(key), base.read(stored))):
                raise self._only_merged(f"its {name} is not this checkpoint's")

    def _check_activation(self) -> None:
        vocabulary, _ = self._shapes[f"{self._embedding}.weight"]
        if unknown := [token for token in self.invocation if not 0 <= token < vocabulary]:
            raise self._config.refusal(
                f"{unknown[0]} in its alora_invocation_tokens is not among this model's "
                f"{vocabulary} token ids",
                "Correct it, or serve the model that the adapter was trained on.",
            )
        linears = {*self._decoder.layer_linears, *self._decoder.outer_linears}
        if embeddings := self._pairs.keys() - linears:
            raise self._config.refusal(
                f"it is an activated LoRA on {some(embeddings)}, and PEFT activates only linear "
                "layers",
                "Train it without the embedding.",
            )

    def _only_merged(self, reason: str) -> ConfigError:
        if self.invocation:
            return self._config.refusal(
                reason, "An activated LoRA shares the base's cache, so it needs the base's weights."
            )
        return ConfigError(
            f"The adapter in {self.folder} cannot be chosen by each request: {reason}. Merge it "
            "into the unquantised model, with VLLM_SPYRE_LORA_ADAPTER."
        )

    def _names_in_transformers(self, stored: Iterable[str]) -> dict[str, str]:
        """The names that the config's patterns were written for, by module."""
        modules = {weight.module for weight in self._decoder.weights.values()}
        if not (prefix := self._decoder.key_prefix):
            return {module: module for module in modules}
        homes = sorted(DECODER_HOMES, key=lambda home: not any(n.startswith(home) for n in stored))
        namings = [
            {
                m: prefix + m if home.startswith(prefix) else m.replace("model.", home, 1)
                for m in modules
            }
            for home in homes
        ]
        matching = (names for names in namings if any(map(self._config.targets, names.values())))
        return next(matching, namings[0])

    def _own(self, name: str) -> str:
        """A stored name, as the decoder's checkpoint has it."""
        prefix = self._decoder.key_prefix
        name = published_name(f"{name}.").removeprefix(prefix)[:-1] if prefix else name
        return self._decoder.usual_key(name)

    def _targets(self, module: str) -> bool:
        if len(self._shapes.get(f"{module}.weight", ())) != 2:
            return False
        is_tied = self._is_tied and module in (self._embedding, self._head)
        return (is_tied and self._config.ties_factors) or self._config.targets(self._names[module])

    def _find_tensors(self, keys: dict[str, str]) -> None:
        """Finds the factors and the whole weights. Like PEFT, it skips untargeted modules."""
        factors: dict[str, dict[str, str]] = {}
        tower = []
        for name, key in keys.items():
            if match := FACTOR.fullmatch(name):
                factors.setdefault(match[1], {})[match[2]] = key
            elif (own := self._own(name.replace(".base_layer.", "."))) in self._shapes:
                if self._targets(own.rpartition(".")[0]) == (".base_layer." in name):
                    self._whole[own] = key
            elif STACK.fullmatch(own):
                raise self._config.refusal(f"it replaces the experts' weights ({name})")
            elif self._in_tower(name) and ".lora_" not in name:
                tower.append(name)
        unfit: list[str] = []
        for name, pair in factors.items():
            module = self._own(name)
            if not (self._targets(module) if module in self._names else self._config.targets(name)):
                continue
            if self._in_tower(name):
                # Training on text alone leaves B at zero there.
                tower += [name] * all(self._tensors.read(key).any() for key in pair.values())
            elif module in self._names and len(pair) == 2:
                self._pairs[module] = _Pair(pair["A"], pair["B"], "lora_embedding" in pair["A"])
            else:
                unfit += pair.values()
        if unfit:
            raise self._misfit(unfit)
        if tower:
            raise self._config.refusal(f"it changes how images are encoded ({some(tower, 3)})")
        if not self._pairs:
            raise ConfigError(
                f"The adapter in {self.folder} would change nothing: it holds no LoRA tensors for "
                "a layer of this model that its target_modules names. Check that both of its "
                "files belong together, and to this model."
            )

    def _in_tower(self, name: str) -> bool:
        return bool(self._decoder.key_prefix) and published_name(name).startswith(TOWER)

    def _share_factors(self) -> None:
        both = self._embedding, self._head
        if pairs := [self._pairs[module] for module in both if module in self._pairs]:
            self._pairs |= dict.fromkeys(both, pairs[-1])

    def _share_weights(self) -> None:
        """What PEFT loads into one of two tied modules reaches the other. The head comes last."""
        shared = [
            f"{module}.weight"
            for module in (self._embedding, self._head)
            if self._config.ties_copies or not self._config.copies(self._names[module])
        ]
        if keys := [self._whole[name] for name in shared if name in self._whole]:
            self._whole |= dict.fromkeys(shared, keys[-1])

    def _check_shapes(self) -> None:
        expected = {key: self._shapes[name] for name, key in self._whole.items()}
        for module, (a, b, transposed) in self._pairs.items():
            rows, columns = self._shapes[f"{module}.weight"][:: -1 if transposed else 1]
            rank = self._config.rank(self._names[module])
            expected |= {a: (rank, columns), b: (rows, rank)}
        stored = self._tensors.shapes
        wrong = [key for key, shape in expected.items() if stored[key] != shape or not all(shape)]
        tables = (self._whole.get(f"{module}.weight") for module in (self._embedding, self._head))
        vocabulary, width = self._shapes[f"{self._embedding}.weight"]
        for shape in (stored[key] for key in tables if key in wrong):
            if shape[1:] == (width,):
                raise ConfigError(
                    f"The adapter in {self.folder} has a vocabulary of {shape[0]} tokens, and this "
                    f"model one of {vocabulary}. Call resize_token_embeddings({shape[0]}) on the "
                    "model, merge the adapter with PEFT's merge_and_unload(), and serve the result."
                )
        if wrong:
            raise self._misfit(wrong)

    def _misfit(self, keys: list[str]) -> ConfigError:
        return ConfigError(
            f"The adapter in {self.folder} does not fit this model: {some(keys, 3)} lack their "
            "pair, name no layer of it, or have another shape than the model and the adapter's "
            f"rank give. It was trained on {self.base or 'a model that it does not name'}. If "
            "that is this model, copy the adapter again. If not, serve that one."
        )

    def _factors(self, module: str) -> Factors:
        pair = self._pairs[module]
        a, b = (self._tensors.read(key).to(torch.float32, copy=True) for key in (pair.a, pair.b))
        down, up = (b.T.contiguous(), a.T.contiguous()) if pair.transposed else (a, b)
        return Factors(down, up * self._config.scale(self._names[module]))


def _keys_by_name(keys: Iterable[str]) -> dict[str, str]:
    """Drops PEFT's prefix. If no key has it, PEFT would apply nothing, but we use them all."""
    seen = [key for key in keys if key.startswith(PEFT_PREFIX)] or keys
    return {key.replace("_orig_mod.", "").rpartition(PEFT_PREFIX)[2]: key for key in seen}


def _is_copy(saved: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether they are equal, allowing for a trainer that rounded the base to 16 bits."""
    if saved.shape != base.shape or base.element_size() == 1:
        return False
    parts = list(zip(saved.split(ROWS_AT_ONCE), base.split(ROWS_AT_ONCE), strict=True))
    return any(
        all(torch.equal(ours, theirs.to(held).to(saved.dtype)) for ours, theirs in parts)
        for held in (base.dtype, torch.bfloat16, torch.float16)
    )
