# SPDX-License-Identifier: Apache-2.0
"""One real engine behind any number of API servers, all in this process.

Parsers and templates belong to the API server, so another one costs no new engine. The
model is a tiny Idefics3 with random weights: it is quick, and it takes images.
"""

import copy
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import uvicorn
from anyio.from_thread import BlockingPortal, start_blocking_portal

from tests.support.answers import EOS, VOCAB_SIZE, WEATHER
from tests.support.servers import DEFAULT_ARGS, Server, save_tokenizer
from vllm import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

MODEL_NAME = "tiny"
CONTEXT = 512
# SmolLM2's ids from 3 on, which it has no use for.
_RENAMED = {
    "<repo_name>": "<image>",
    "<reponame>": "<｜tool▁sep｜>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
    "<gh_stars>": "<｜tool▁calls▁begin｜>",
    "<issue_start>": "<｜tool▁calls▁end｜>",
    "<issue_comment>": "<｜tool▁call▁begin｜>",
    "<issue_closed>": "<｜tool▁call▁end｜>",
    "<jupyter_start>": "<fake_token_around_image>",
    "<jupyter_text>": "<global-img>",
    "<jupyter_code>": "<end_of_utterance>",
}
_IMAGE_ID = 3
# A `logit_bias` under which a grammar's markup is not spelt out letter by letter.
WHOLE_MARKUP = {str(token): 100 for token in range(4, 11)}
# The same for `"`, `:`, `{` and `}`, or the model would never stop writing spaces.
FORCED_CALL = {
    "tools": [{"type": "function", "function": {**WEATHER, "strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "logit_bias": WHOLE_MARKUP | {str(token): 100 for token in (EOS, 18, 42, 107, 109)},
    "max_tokens": 200,
}
_TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class FrontEnd(Server):
    app: Any = None


class _WithOwnRenderer:
    """An API server keeps its chat template in its engine client's renderer."""

    def __init__(self, engine: AsyncLLM) -> None:
        self._engine, self.renderer = engine, copy.copy(engine.renderer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class FrontEnds:
    def __init__(self, folder: Path, portal: BlockingPortal, stack: ExitStack) -> None:
        self.portal, self._folder, self._stack = portal, folder, stack
        self._started: dict[tuple[str, ...], FrontEnd] = {}
        engine_args = AsyncEngineArgs.from_cli_args(self._parse())
        self.engine = portal.call(AsyncLLM.from_engine_args, engine_args)
        stack.callback(portal.call, self.engine.shutdown)

    def __call__(self, *options: str) -> FrontEnd:
        """The server with these options of `vllm serve`."""
        if options not in self._started:
            self._started[options] = self._start(self._parse(*options))
        return self._started[options]

    def parsing(self, tool_parser: str) -> FrontEnd:
        return self("--enable-auto-tool-choice", "--tool-call-parser", tool_parser)

    def _parse(self, *options: str) -> Any:
        model = "--model", str(self._folder), "--served-model-name", MODEL_NAME
        sizes = "--max-model-len", str(CONTEXT), "--kv-cache-memory-bytes", "64M"
        parser = make_arg_parser(FlexibleArgumentParser())
        return parser.parse_args([*model, *DEFAULT_ARGS, *sizes, *options])

    def _start(self, args: Any) -> FrontEnd:
        app = build_app(args, ("generate",), self.engine.model_config)
        engine: Any = _WithOwnRenderer(self.engine)
        self.portal.call(init_app_state, engine, app.state, args, ("generate",))
        listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        serving = self.portal.start_task_soon(server.serve, [listener])
        self._stack.callback(serving.result)
        self._stack.callback(setattr, server, "should_exit", True)
        return FrontEnd(f"http://127.0.0.1:{listener.getsockname()[1]}", app=app)


@contextmanager
def serve_front_ends(folder: Path) -> Iterator[FrontEnds]:
    _save_model(folder)
    with start_blocking_portal() as portal, ExitStack() as stack:
        yield FrontEnds(folder, portal, stack)


def _save_model(folder: Path) -> None:
    save_tokenizer(folder, _TEMPLATE, _RENAMED)
    edge = {"longest_edge": 28}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(
            size=edge, max_image_size=edge, do_image_splitting=False
        ),
        transformers.AutoTokenizer.from_pretrained(folder),
        image_seq_len=4,
        chat_template=_TEMPLATE,
    )
    processor.save_pretrained(folder)
    sizes = dict(
        hidden_size=64, intermediate_size=64, num_attention_heads=1, num_hidden_layers=2
    )
    config = transformers.Idefics3Config(
        vision_config=dict(sizes, image_size=28, patch_size=14),
        text_config=dict(sizes, model_type="llama", vocab_size=VOCAB_SIZE),
        image_token_id=_IMAGE_ID,
        scale_factor=1,
        pad_token_id=EOS,
    )
    model = transformers.Idefics3ForConditionalGeneration(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            # Large logits, so that a few tokens hold most of the mass.
            weight.normal_(std=0.6 if "lm_head" in name else 0.15, generator=generator)
    model.save_pretrained(folder)
