"""Runs the scheduler's steps on every rank: it calls the connector as vLLM's model runner does, around `pages.py`."""

import mmap
import random
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from kvgrid.engine.without_gpu.executor import MetaExecutor
from tests.large_models.outcomes import Page
from tests.large_models.pages import NULL_BLOCK, layers_of, prefix_digests

ANSWER_TOKEN = 7
"""The model always says this. Its draft does not, so some drafted tokens are rejected."""
_SPARE_TOKENS = 16


@dataclass
class _Sequence:
    """What the workers know of a running request."""

    known_tokens: int
    digests: np.ndarray
    tables: list[list[int]]
    """The block table of each KV group."""
    computed_tokens: int
    """The scheduler runs ahead, and its own count may include drafted tokens that are then rejected."""


class _Span(NamedTuple):
    """The tokens that one request computes in a step. Those from `first_rejected` on are wrong guesses."""

    start: int
    first_rejected: int
    end: int


@dataclass
class Reading:
    """What attention found when a request began, and again after each preemption."""

    hits: list[int] = field(default_factory=list)
    """The tokens that were not computed."""
    loads: int = 0
    pages: int = 0
    wrong: list[Page] = field(default_factory=list)


class PageExecutor(MetaExecutor):
    """Computes made-up KV, and checks the pages of every hit."""

    def _init_executor(self):
        super()._init_executor()
        self.readings = defaultdict(Reading)
        self.rejected_tokens = 0
        self.leave_out = None
        """For the controls: given a `Page` that is being loaded, whether it is to stay empty."""
        self._sequences = {}
        self._loads = set()
        self._chance = random.Random(0)

    def initialize_from_config(self, kv_cache_configs):
        super().initialize_from_config(kv_cache_configs)
        self.layers = [layers_of(worker) for worker in self.workers]

    def wipe(self):
        for worker in self.workers:
            worker.memory.madvise(mmap.MADV_DONTNEED)  # the pages read as zeros again

    def execute_model(self, step, non_block=False):
        assert not step.kv_cache_block_copies
        for job in step.kv_connector_metadata.load_jobs.values():
            name, load, _piece = job.req_id.split("\0")
            self.readings[name].loads += load not in self._loads
            self._loads.add(load)
        self._update_sequences(step)
        spans = {}
        sampled = {}
        for name in step.num_scheduled_tokens:
            spans[name], sampled[name] = self._advance(step, name)
        outputs = []
        for worker, layers in zip(self.workers, self.layers, strict=True):
            output = ModelRunnerOutput(req_ids=list(sampled), sampled_token_ids=list(sampled.values()))
            output.kv_connector_output = self._step(worker.connector, layers, step, spans)
            outputs.append(output)
        self._output = Future()
        self._output.set_result(self.kv_output_aggregator.aggregate(outputs))
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def take_draft_token_ids(self):
        return None

    def _update_sequences(self, step):
        for new in step.scheduled_new_reqs:
            answer = [ANSWER_TOKEN] * (new.sampling_params.max_tokens + _SPARE_TOKENS)
            self._sequences[new.req_id] = _Sequence(
                known_tokens=len(new.prefill_token_ids),
                digests=prefix_digests(new.prefill_token_ids + answer),
                tables=[list(table) for table in new.block_ids],
                computed_tokens=new.num_computed_tokens,
            )
            self.readings[new.req_id].hits.append(new.num_computed_tokens)
        running = step.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            for group, new_blocks in enumerate(blocks or ()):
                self._sequences[name].tables[group] += new_blocks

    def _advance(self, step, name):
        """Returns the request's span in this step, and the tokens that it samples."""
        sequence = self._sequences[name]
        drafted = len(step.scheduled_spec_decode_tokens.get(name, ()))
        rejected = self._chance.randint(0, drafted)
        end = sequence.computed_tokens + step.num_scheduled_tokens[name]
        span = _Span(sequence.computed_tokens, end - rejected, end)
        sequence.computed_tokens = span.first_rejected
        self.rejected_tokens += rejected
        return span, [] if end < sequence.known_tokens else [ANSWER_TOKEN] * (1 + drafted - rejected)

    def _step(self, connector, layers, step, spans):
        transfers = step.kv_connector_metadata
        # vLLM's worker removes jobs from these, and in a real engine each worker has its own copy.
        transfers = type(transfers)(**vars(transfers) | {"store_jobs": dict(transfers.store_jobs)})
        connector.handle_preemptions(transfers)
        connector.bind_connector_metadata(transfers)
        self._forward(layers, step, spans)
        connector.start_load_kv(None)
        if self.leave_out:
            self._undo_loads(layers, transfers.load_jobs.values())
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return output

    def _forward(self, layers, step, spans):
        for layer in layers:
            if step.new_block_ids_to_zero:
                layer.words[step.new_block_ids_to_zero] = 0
        new_names = {new.req_id for new in step.scheduled_new_reqs}
        for layer in layers:
            # As in vLLM, a layer writes the KV of all requests first: one may hit what another computes in this step.
            for name, span in spans.items():
                sequence = self._sequences[name]
                table = sequence.tables[layer.group]
                layer.compute(table, sequence.digests, span.start, span.first_rejected)
                if span.first_rejected < span.end:
                    layer.compute(table, ~sequence.digests, span.first_rejected, span.end)
            for name in new_names:
                if spans[name].start:
                    self._read(layer, name, spans[name].start)

    def _read(self, layer, name, next_token):
        sequence = self._sequences[name]
        pages = layer.check(sequence.tables[layer.group], sequence.digests, next_token)
        reading = self.readings[name]
        reading.pages += len(pages)
        reading.wrong += [page for page, is_right in pages.items() if not is_right]

    def _undo_loads(self, layers, jobs):
        """Empties the pages that `leave_out` chooses. They were wiped, so it is as if they had not been copied."""
        for job in jobs:
            targets = job.dst_spec
            by_group = np.split(targets.block_ids, np.cumsum(targets.group_sizes))
            for layer in layers:
                for index, block in enumerate(by_group[layer.group], targets.block_indices[layer.group]):
                    if block != NULL_BLOCK and self.leave_out(Page(layer.worker, layer.group, layer.name, index)):
                        layer.words[block] = 0
