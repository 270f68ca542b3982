"""Runs a model and tells what kinds of tasks its plans held."""

import legato


class Watched:
    def __init__(self, model, threads=2):
        self.session, self.kinds, self.plans = legato.Session(model, threads), [], 0
        self.session.program.resources.on_plan = self._note

    def _note(self, nodes, draft):
        self.plans += 1
        self.kinds += [task.kind for step in draft.steps for task in step.tasks]

    def run(self, **feeds):
        return self.session.run(None, feeds)

    @property
    def products(self):
        return {kind for kind in self.kinds if kind.startswith(("product", "depthwise"))}
