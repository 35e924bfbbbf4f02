"""A runtime that gets its responses by itself, as an agent CLI does."""

from turnbuckle.config import REDUCED_FEATURES, RuntimeCapability, RuntimeCapabilityMatrix
from turnbuckle.messages import ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from turnbuckle.runtime import Runtime
from turnbuckle.usage import RequestUsage


class Outside(Runtime):
    """Each step is a call, or the pieces of an answer. It reports no end of a part."""

    id = "outside"

    def __init__(self, *steps, usage=RequestUsage(input_tokens=7, output_tokens=3)):  # noqa: B008
        self.steps, self.usage, self.contexts = list(steps), usage, []

    def capabilities(self):
        features = REDUCED_FEATURES.to_capability_set() | {RuntimeCapability.STREAMING_DELTAS}
        return RuntimeCapabilityMatrix(**{feature.value: True for feature in features})

    async def run_turn(self, context):
        host = context.host
        self.contexts.append(context)
        while True:
            part = self.steps.pop(0)
            if isinstance(part, list):
                host.emit(PartStartEvent(0, TextPart("")))
                for piece in part:
                    host.emit(PartDeltaEvent(0, TextPartDelta(piece)))
                part = TextPart("".join(part))
            await host.record_response(ModelResponse([part], self.usage, "far-1", "far"))
            if end := await host.respond():
                return end.output
