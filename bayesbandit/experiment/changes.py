"""Changes of course: arms that come and go, and another model or policy."""

import time
from collections.abc import Hashable
from typing import Any

from bayesbandit.core import Belief, Policy, Space
from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.experiment import inputs
from bayesbandit.experiment.recorder import Recorder, grown
from bayesbandit.models import Model
from bayesbandit.policies import WithPropensities
from bayesbandit.policies.learning import model_of, with_models
from bayesbandit.storage.ledger import Call, Entry


def deployable(policy: Any, space: Space) -> Policy:
    """The policy, with a floor under its probabilities unless it has one of its own."""
    if not isinstance(policy, Policy):
        hint = (
            "Thompson(model)" if isinstance(policy, Model | Belief) else "UCB() or Thompson(model)"
        )
        raise TypeError(
            f"policy must be a policy such as {hint}, but it is {checks.brief(policy)}."
        )
    return WithPropensities(policy) if space.is_single and not policy.sets_own_floor else policy


def add_arm(recorder: Recorder, arm: Hashable, model: Any, prior: Any) -> None:
    ledger = recorder.ledger
    setup, (label,) = ledger.setup, inputs.labels([arm])
    if (position := ledger.positions.get(label)) is not None:
        if position not in ledger.retired or model is not None or prior is not None:
            raise ValueError(
                f"{label!r} is already an arm. refit changes its prior, and add_arm "
                "without settings brings it back if it is retired."
            )
        _note(recorder, "restore", position)
        return
    labels = inputs.labels([*setup.labels, label])
    policy = recorder.learner.policy
    if prior is not None and (model is not None or not model_of(policy)):
        raise ValueError("prior is for a policy's ready-made model, and not with model=.")
    if model is not None:
        switch(recorder, model, labels)
    else:
        setup = setup._replace(labels=labels, priors=(*setup.priors, inputs.prior(prior)))
        recorder.commit(recorder.refitted(grown(policy, setup), setup))


def remove_arm(recorder: Recorder, arm: Hashable) -> None:
    ledger = recorder.ledger
    position = labelling.position("arm", arm, ledger.setup.labels)
    if position in ledger.retired:
        return
    if ledger.active.sum() == 1:
        raise ValueError(f"{arm!r} is the last arm. Add another before removing it.")
    _note(recorder, "retire", position)


def switch(recorder: Recorder, given: Any, labels: Labels | None) -> None:
    """Refit the history with another model or policy, for these arms or else for its own."""
    policy, setup = recorder.learner[:2]
    if isinstance(given, Model):
        if model_of(policy) is None:
            raise ValueError("This policy has no model to replace. Give a whole policy.")
        given = with_models(policy, lambda _: given)
    policy = deployable(given, recorder.space)
    model = model_of(policy)
    own = (model.own_labels() if model else None) or setup.labels
    if labels is None:
        is_named = labelling.is_named(own) or not labelling.is_named(setup.labels)
        labels = inputs.labels(own) if is_named else setup.labels
    if labels[: len(setup.labels)] != setup.labels:
        raise ValueError(
            f"The model's arms must start with {checks.brief(list(setup.labels))}, retired "
            f"ones too, but they are {checks.brief(list(labels))}."
        )
    setup = setup._replace(labels=labels, priors=())
    recorder.commit(recorder.refitted(policy, setup))


def _note(recorder: Recorder, kind: str, position: int) -> None:
    recorder.commit(recorder.learner, Entry(Call(kind, time.time(), position)))
