"""Every place where kvgrid replaces a function of vLLM's or uses one of its private names.

Read this package before you raise vLLM's version. Each function gives its reason, and has a test in
tests/platform/engine/patches/ that fails when vLLM moves what it hooks.

| Module           | Process                  | Hooks                                                         |
|------------------|--------------------------|---------------------------------------------------------------|
| `tokenizer`      | gateway                  | The renderer's step from text to token ids                    |
| `validation`     | gateway and replica      | Pydantic's validators of requests, to stop at the first error |
| `wide_unions`    | gateway and replica      | The same validators, to try only the branches of one `type`   |
| `long_prompts`   | gateway and replica      | The renderer's tokenising, to stop at the end of the context  |
| `token_ids`      | replica                  | The HTTP handlers, to hand them the gateway's token ids       |
| `counting`       | replica                  | The HTTP handlers' renderers, to count a request's tokens     |
| `media`          | replica                  | The names of images                                           |
| `object_stores`  | replica                  | The Run:ai streamer's clients for S3 and Google Cloud Storage |
| `loader`         | replica                  | The weight loader's choice of files                           |
| `outputs`        | replica                  | The output processor, for the scheduler's hit counts          |
| `samples`        | replica                  | The output processor's state of each request, for its usage   |
| `ranks`          | replica                  | Utility calls to one data-parallel rank                       |
| `config`         | replica and whole engine | The default of `enable_mm_embeds`                             |
| `block_hashes`   | scheduler                | The block hasher, and an adapter's part in a hash             |
| `scheduler`      | scheduler                | Utility calls, step results, evictions, offloading's stores   |
| `fair_scheduler` | scheduler                | The queues, and the length of each request's chunk            |
| `preemption`     | scheduler                | Preempting a request, and the blocks that one needs           |
| `model_runner`   | worker                   | The order of zeroing a block and waiting for its stores       |
| `cuda`           | worker on a GPU          | Registering host memory, and batched copies                   |
| `without_gpu`    | child of `kvgrid plan`   | The choice of platform, process groups, kernel block sizes    |

Importing a module here patches nothing. This file imports none of them, so each process loads only the parts of vLLM
that it needs.

`portable_cpu/` and `paced/` are whole stand-in platforms. They keep their own swaps of kernels and defaults, and an
engine on a GPU runs none of those.
"""
