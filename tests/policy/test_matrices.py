import dataclasses
import json

import pytest

from turnbuckle.exceptions import UserError
from turnbuckle.policy import (
    CANONICAL_CAPABILITIES,
    MODEL_CAPABILITIES,
    Policy,
    RunnerCapability,
    RunnerCapabilityMatrix,
    RunnerMetadata,
    RunnerTrustProfile,
    capability_requires_grant,
    capability_supported,
    default_runner_capability_matrices,
    get_runner_capability_matrix,
    matrix_for,
    undeclared_matrix,
)

PROVIDERS = (
    "openai openai_responses openai_chat anthropic anthropic_messages gemini local_openai_compatible "
    "local_ollama local_lm_studio local_vllm"
)
LIVE = ("S S+ S+ S+ S S+ S+ S - - - - -", "live medium prompt-for-approval")
PROVIDER = ("U+ U+ U+ S+ U+ U+ U+ S S+ S+ S+ S+ S", "live medium prompt-for-approval")
TABLE = {
    **dict.fromkeys(["codex", "native", "claude-code", "gemini-cli"], LIVE),
    "claude": ("P P+ U+ U+ P P+ P+ S - - - - -", "prompt-handoff medium deny-by-default"),
    "gemini": ("P U+ U+ U+ P U+ P+ S - - - - -", "prompt-handoff low deny-by-default"),
    "fixture": ("U+ U+ U+ U+ U+ U+ U+ S - - - - -", "fixture high allow-with-receipt"),
    **{f"provider_{name}": PROVIDER for name in PROVIDERS.split()},
}


def custom(*entries, runner="mine"):
    return RunnerCapabilityMatrix(
        runner=RunnerMetadata(id=runner, name="Mine", adapter="mine", mode="live"),
        trust=RunnerTrustProfile(level="low", boundary="A box."),
        capabilities=list(entries),
    )


@pytest.mark.parametrize("runner", TABLE)
def test_built_in_matrix(runner):
    matrix = get_runner_capability_matrix(runner)
    entries = [matrix.entry(name) for name in (*CANONICAL_CAPABILITIES, *MODEL_CAPABILITIES)]
    cells = " ".join(e.support[0].upper() + "+" * e.grant_required if e else "-" for e in entries)
    profile = f"{matrix.runner.mode} {matrix.trust.level} {matrix.trust.default_grant_posture}"
    assert (cells, profile) == TABLE[runner]
    assert matrix.trust.requires_receipts == (runner != "fixture")
    assert matrix is matrix_for(runner)
    assert RunnerCapabilityMatrix.from_json(matrix.to_json()) == matrix


def test_the_built_ins_are_exactly_the_table_and_cannot_be_edited():
    default_runner_capability_matrices().clear()
    assert default_runner_capability_matrices().keys() == TABLE.keys()
    with pytest.raises(AttributeError):
        matrix_for("codex").entry("file.write").grant_required = False
    assert isinstance(matrix_for("codex").capabilities, tuple)


@pytest.mark.parametrize("runner", ["codx", "zzz"])
def test_an_unknown_runner_names_the_known_ones(runner):
    with pytest.raises(KeyError) as error:
        get_runner_capability_matrix(runner)
    assert all(known in str(error.value) for known in TABLE)


def test_helpers():
    claude = matrix_for("claude")
    names = ["result.structured", "file.read", "shell.execute", "never.heard"]
    assert [capability_supported(claude, name) for name in names] == [True, False, False, False]
    assert [capability_requires_grant(claude, name) for name in names] == [False, False, True, True]


def test_a_runner_that_declares_nothing():
    matrix = matrix_for("plugin")
    assert matrix == undeclared_matrix("plugin")
    assert (matrix.trust.level, matrix.trust.default_grant_posture) == ("low", "prompt-for-approval")
    assert all(capability_requires_grant(matrix, name) for name in CANONICAL_CAPABILITIES)


def test_the_policys_matrix_beats_the_declared_one_which_beats_the_built_in():
    own, declared = custom(runner="codex"), custom(runner="other")
    assert Policy(matrices=[own]).matrix("codex", declared) is own
    assert Policy().matrix("codex", declared) is declared
    assert Policy(matrices=[own]).matrix("native") is matrix_for("native")


def test_an_edited_copy_has_its_own_entries():
    codex = matrix_for("codex")
    edited = dataclasses.replace(codex, capabilities=[RunnerCapability("file.read", "unsupported")])
    assert capability_supported(codex, "file.read")
    assert not capability_supported(edited, "file.read")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RunnerCapability("a.b", "suported"), "Did you mean 'supported'"),
        (lambda: RunnerCapability("a.b", "supported", grant_required=None), "true or false"),
        (lambda: RunnerCapability("file.*", "unsupported"), "exact names"),
        (lambda: RunnerTrustProfile(level="hihg", boundary="x"), "Did you mean 'high'"),
        (lambda: RunnerMetadata(id="", name="x", adapter="x", mode="live"), "RunnerMetadata.id"),
        (lambda: custom(RunnerCapability("a", "supported"), RunnerCapability("a", "unsupported")), "twice"),
        (lambda: custom({"name": "a", "support": "supported", "grant_requred": False}), "'grant_required'"),
        (lambda: custom({"name": "a"}), "needs the key 'support'"),
        (lambda: RunnerCapabilityMatrix.from_json("{"), "not valid JSON"),
        (lambda: RunnerCapabilityMatrix.from_json("[]"), "must be a mapping"),
        (lambda: RunnerCapabilityMatrix.from_dict({"version": "0.10.0", "new": 1}), "newer .* Upgrade"),
        (lambda: RunnerCapabilityMatrix.from_dict({"version": 1}), "looks like"),
        (lambda: RunnerCapabilityMatrix.from_dict({"schema": "other"}), "has the schema"),
    ],
)
def test_mistakes_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_versioned_and_explicit(encoding):
    matrix = custom(RunnerCapability("a.b", "supported"))
    data = json.loads(matrix.to_json())
    assert (data["schema"], data["version"]) == ("turnbuckle.runner_capability_matrix", "0.1.0")
    assert data["capabilities"][0]["grant_required"] is True
    assert RunnerCapabilityMatrix.from_json(matrix.to_json().encode(encoding)) == matrix
