"""Runs the scheduler's steps on every rank: it calls the connector as vLLM's model runner does, around `pages.py`."""

import mmap
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from kvgrid.engine.without_gpu.executor import MetaExecutor
from tests.large_models.outcomes import Page
from tests.large_models.pages import NULL_BLOCK, layers_of, prefix_digests

ANSWER_TOKEN = 7
"""The model always says this, and so does its draft, whose tokens are therefore all accepted."""
_SPARE_TOKENS = 16


@dataclass
class _Sequence:
    """What the workers know of a running request."""

    known_tokens: int
    digests: np.ndarray
    tables: list[list[int]]
    """The block table of each KV group."""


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
        self.leave_out = None
        """For the controls: given a `Page` that is being loaded, whether it is to stay empty."""
        self._sequences = {}

    def initialize_from_config(self, kv_cache_configs):
        super().initialize_from_config(kv_cache_configs)
        self.layers = [layers_of(worker) for worker in self.workers]

    def wipe(self):
        for worker in self.workers:
            worker.memory.madvise(mmap.MADV_DONTNEED)  # the pages read as zeros again

    def execute_model(self, step, non_block=False):
        assert not step.kv_cache_block_copies
        for job in step.kv_connector_metadata.load_jobs.values():
            self.readings[job.req_id].loads += 1
        starts = self._update_sequences(step)
        names = list(step.num_scheduled_tokens)
        sampled = [self._sample(step, name, starts[name]) for name in names]
        outputs = []
        for worker, layers in zip(self.workers, self.layers, strict=True):
            output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
            output.kv_connector_output = self._step(worker.connector, layers, step, starts)
            outputs.append(output)
        self._output = Future()
        self._output.set_result(self.kv_output_aggregator.aggregate(outputs))
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def take_draft_token_ids(self):
        return None

    def _update_sequences(self, step):
        """Returns the first token that each scheduled request computes."""
        starts = {}
        for new in step.scheduled_new_reqs:
            answer = [ANSWER_TOKEN] * (new.sampling_params.max_tokens + _SPARE_TOKENS)
            digests = prefix_digests(new.prefill_token_ids + answer)
            tables = [list(table) for table in new.block_ids]
            self._sequences[new.req_id] = _Sequence(len(new.prefill_token_ids), digests, tables)
            self.readings[new.req_id].hits.append(new.num_computed_tokens)
            starts[new.req_id] = new.num_computed_tokens
        running = step.scheduled_cached_reqs
        for name, start, blocks in zip(
            running.req_ids, running.num_computed_tokens, running.new_block_ids, strict=True
        ):
            starts[name] = start
            for group, new_blocks in enumerate(blocks or ()):
                self._sequences[name].tables[group] += new_blocks
        return starts

    def _sample(self, step, name, start):
        if start + step.num_scheduled_tokens[name] < self._sequences[name].known_tokens:
            return []
        return [ANSWER_TOKEN] * (1 + len(step.scheduled_spec_decode_tokens.get(name, ())))

    def _step(self, connector, layers, step, starts):
        transfers = step.kv_connector_metadata
        # vLLM's worker removes jobs from these, and in a real engine each worker has its own copy.
        transfers = type(transfers)(**vars(transfers) | {"store_jobs": dict(transfers.store_jobs)})
        connector.handle_preemptions(transfers)
        connector.bind_connector_metadata(transfers)
        self._forward(layers, step, starts)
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

    def _forward(self, layers, step, starts):
        for layer in layers:
            if step.new_block_ids_to_zero:
                layer.words[step.new_block_ids_to_zero] = 0
        new_names = {new.req_id for new in step.scheduled_new_reqs}
        for layer in layers:
            # As in vLLM, a layer writes the KV of all requests first: one may hit what another computes in this step.
            for name, start in starts.items():
                sequence = self._sequences[name]
                end = start + step.num_scheduled_tokens[name]
                layer.compute(sequence.tables[layer.group], sequence.digests, start, end)
            for name in new_names:
                if starts[name]:
                    self._read(layer, name, starts[name])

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
