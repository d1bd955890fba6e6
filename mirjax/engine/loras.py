"""An engine's named LoRA adapters. A request takes the one that its name stands for when it is submitted."""

from collections.abc import Mapping

from mirjax.checkpoints.lora import LoraSource, read_adapter
from mirjax.engine.checkpoint import LoadedWeights
from mirjax.engine.core import Core
from mirjax.engine.hosts import Hosts
from mirjax.engine.shared_weights import follow
from mirjax.frontend import Input
from mirjax.models import Model
from mirjax.models.layers.lora import ModuleLora
from mirjax.runtime import Runner
from mirjax.types.checks import Number, suggestion
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.lora import Factors, Lora


class Loras:
    """`by_name` is replaced and never changed, so any thread may read it."""

    def __init__(self, core: Core, hosts: Hosts) -> None:
        self._core, self._hosts = core, hosts
        self.by_name: Mapping[str, Lora] = {}
        # The digests of the adapters that were taken from a trainer's model.
        self._from_models: frozenset[bytes] = frozenset()

    def add(self, name: str, source: LoraSource, alpha: float | None) -> None:
        """Steps go on while the adapter is read. If anything is wrong with it, nothing changes."""
        self._core.require_open()
        if not isinstance(name, str) or not name:
            raise InvalidArgumentError(f"an adapter's name must be a string that is not empty, but is {name!r:.80}")
        runner, alpha = self._runner(), None if alpha is None else Number(0, above=True)("alpha", alpha)
        if isinstance(source, Model) and isinstance(runner.weights, LoadedWeights) and runner.weights.adapted:
            raise InvalidArgumentError(
                "the engine's weights came from a model whose adapter is merged into them, so a model's adapter would "
                "be applied twice; build the engine on the base alone, with share_weights=True or with no weights. To "
                "stack a second adapter on the first, give weights=mirjax.tensors_of(model)"
            )
        modules, classifier = read_adapter(source, runner.weights.model, alpha)
        factors = _scaled(modules)
        runner.loras.layout.require_fit(factors)
        lora = Lora.of(factors, classifier.to_bytes() if classifier else b"")
        with self._core.paused("add_lora"):
            self._hosts.require_equal("adapters", [name, lora.digest.hex()])
            follow(self._core, source)
            runner.expect_loras()
            if not self._core.asleep:
                runner.allocate_loras()
            self.by_name = {**self.by_name, name: lora}
            taken = self._from_models | ({lora.digest} if isinstance(source, Model) else set())
            self._from_models = taken & {each.digest for each in self.by_name.values()}

    def require_none_from_a_model(self) -> None:
        """Raises if merging a model's adapter into the weights would make some requests apply it twice."""
        if names := [name for name, lora in self.by_name.items() if lora.digest in self._from_models]:
            raise InvalidArgumentError(
                f"this would merge the model's adapter into the weights, and requests for {names[0]!r} would apply it "
                f"again; to update the adapter, call add_lora({names[0]!r}, model), or else remove_lora it first"
            )

    def remove(self, name: str) -> None:
        with self._core.locks.edit():
            self._core.require_open()
            if not isinstance(name, str) or name not in self.by_name:
                raise InvalidArgumentError(self.unknown(name))
            self.by_name = {other: lora for other, lora in self.by_name.items() if other != name}

    def inherit(self, by_name: Mapping[str, Lora], in_flight: list[Lora]) -> None:
        """Takes over from the engine of a snapshot or a fork, whose requests may have adapters that lost their name."""
        for lora in {lora.digest: lora for lora in (*by_name.values(), *in_flight)}.values():
            runner = self._runner()
            runner.loras.layout.require_fit(lora.by_module())
            runner.expect_loras()
        self.by_name = dict(by_name)

    def attach(self, source: Input) -> Input:
        """The input with the adapter that it names, or else refused. One that has its adapter already keeps it."""
        if (name := source.params.lora) is None or source.refusal or source.request.lora:
            return source
        if (lora := self.by_name.get(name)) is None:
            return source.refuse(ErrorCode.INVALID_PARAMS, self.unknown(name))
        return source.with_request(lora=lora)

    def with_digest(self, digest: bytes) -> Lora | None:
        return next((lora for lora in self.by_name.values() if lora.digest == digest), None)

    def _runner(self) -> Runner:
        runner, config = self._core.runner.parts[0], self._core.config
        if not isinstance(runner, Runner) or not runner.loras.layout.sites:
            raise InvalidArgumentError(
                "only a causal decoder keeps adapters apart; merge this one with LLM(ADAPTER) or update_weights"
            )
        if config.deterministic and config.max_loras is None and runner.loras.layout.implementation != "native":
            raise InvalidArgumentError(
                "on this device a deterministic engine has one step program, which must include the adapters from the "
                "start; build it with max_loras=1 or more"
            )
        return runner

    def unknown(self, name: object) -> str:
        """The error message for a name that no adapter has."""
        fix = suggestion(str(name), self.by_name) if self.by_name else "call add_lora first"
        return f"there is no adapter {name!r:.80}; {fix}"


def lora_of(modules: Mapping[str, ModuleLora]) -> Lora:
    return Lora.of(_scaled(modules))


def _scaled(modules: Mapping[str, ModuleLora]) -> dict[str, Factors]:
    return {module: Factors(a, b * scale) for module, (a, b, scale) in modules.items()}
