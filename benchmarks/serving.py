"""Tokens per second of the `cpu` back end in 16 and 8 bits, other servers, and the limits.

    python -m benchmarks.serving --server llama.cpp=http://127.0.0.1:8080 --chart speed.svg

Other servers must be running already, and serving the same model. OpenVINO runs in the Python that
`--peer-python` names, with no HTTP. Contestants take turns, since a shared machine's speed drifts,
and each keeps its best round.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.peers import Peer
from benchmarks.serving_limit import Machine
from benchmarks.serving_process import serve
from benchmarks.serving_workloads import WARM_UP, WORKLOADS, Client, Workload
from harness.integer_checkpoints import save_integers
from vllm_spyre import host
from vllm_spyre.models.registry import describe_model

OURS, LIMIT = "vllm-spyre", "The machine's limit"
PRECISIONS = {"bf16": None, "int8": "int8"}  # with their VLLM_SPYRE_CPU_WEIGHTS
Contestant = Callable[[Workload], float]  # returns the seconds that it took
Speeds = dict[str, dict[str, float]]  # by contestant, and then by workload


def speed(contestant: Contestant, workload: Workload) -> float:
    contestant(WARM_UP)
    return workload.generated / contestant(workload)


def peer_seconds(peer: Peer, workload: Workload) -> float:
    return peer.ask(requests=workload.draw(), clients=workload.clients)


def race(contestants: dict[str, Contestant], workloads: list[str], rounds: int) -> Speeds:
    speeds = {name: dict.fromkeys(workloads, 0.0) for name in contestants}
    for workload in workloads * rounds:
        for name, contestant in contestants.items():
            measured = speed(contestant, WORKLOADS[workload])
            speeds[name][workload] = max(speeds[name][workload], measured)
            print(f"{workload}, {name}: {measured:.1f} tokens/s", flush=True)
    return speeds


def table(speeds: Speeds) -> str:
    workloads = next(iter(speeds.values()))
    rows = [["Tokens/s", *workloads], ["---"] * (1 + len(workloads))]
    rows += [[name, *(f"{each:.1f}" for each in row.values())] for name, row in speeds.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw_chart(speeds: Speeds, title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.1 + 0.35 * len(speeds)), layout="constrained")
    figure.suptitle(f"{title}: generated tokens per second")
    palette, workloads = {OURS: "#0f62fe", LIMIT: "#e0e0e0"}, next(iter(speeds.values()))
    colours = [palette.get(name.partition(",")[0], "#8d8d8d") for name in speeds]
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for panel, workload in zip(panels, workloads, strict=True):
        bars = panel.barh(list(speeds), [row[workload] for row in speeds.values()], color=colours)
        panel.bar_label(bars, fmt="%.3g", padding=3)
        panel.set(title=workload, xticks=[], xmargin=0.18)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not url.startswith("http"):
        raise argparse.ArgumentTypeError("use NAME=URL, as in llama.cpp=http://127.0.0.1:8080")
    return name, url


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--server",
        type=named_url,
        action="append",
        default=[],
        metavar="NAME=URL",
        help="another server, which may be repeated",
    )
    parser.add_argument("--peer-python", help="a Python that has openvino-genai")
    parser.add_argument(
        "--openvino",
        type=lambda text: text.split("=", 1),
        action="append",
        default=[],
        metavar="NAME=FOLDER",
        help="the model as `optimum-cli export openvino` wrote it, which may be repeated",
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--w4a16", action="store_true", help="also round it to a 4-bit checkpoint")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="a file to draw the results in")
    args = parser.parse_args()

    torch.set_num_threads(host.cpu_count())
    spec = describe_model(transformers.AutoConfig.from_pretrained(args.model))
    machines = {precision: [] for precision in PRECISIONS}

    def limit(precision: str, workload: Workload) -> float:
        if workload is WARM_UP:  # which comes before each turn
            machines[precision].append(Machine.measure(PRECISIONS[precision]))
        return machines[precision][-1].seconds(spec, workload)

    with ExitStack() as running:
        contestants: dict[str, Contestant] = {}
        for precision, weights in PRECISIONS.items():
            server = running.enter_context(serve(args.model, weights=weights))
            contestants[f"{LIMIT}, {precision}"] = partial(limit, precision)
            contestants[f"{OURS}, {precision}"] = server.client.seconds
        if args.w4a16:
            source = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
            folder = running.enter_context(tempfile.TemporaryDirectory())
            rounded, _ = save_integers(source, folder, "W4A16", group_size=32)  # as in Q4_0
            # The checkpoint leaves its head in 16 bits, and a Q4_0 file does not.
            server = running.enter_context(serve(rounded, weights="int8"))
            contestants[f"{OURS}, 4 bits"] = server.client.seconds
        contestants |= {name: Client(url).seconds for name, url in args.server}
        for name, folder in args.openvino:
            peer = running.enter_context(Peer(args.peer_python, "openvino_decoder", folder))
            contestants[name] = partial(peer_seconds, peer)
        speeds = race(contestants, args.workloads, args.rounds)
    print(f"\n{table(speeds)}\n")
    for precision, own in machines.items():
        print(
            f"{host.cpu_count()} cores: up to {max(m.bytes_per_second for m in own) / 1e9:.0f} "
            f"GB/s and {max(m.flops for m in own) / 1e9:.0f} G operations/s in {precision}"
        )
    if args.chart:
        draw_chart(speeds, args.model, args.chart)


if __name__ == "__main__":
    main()
