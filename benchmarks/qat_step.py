"""What QAT costs over float, with the peers interleaved in one run: time of a step, of evaluation, memory and launches.

python benchmarks/qat_step.py [--device cuda] [--autocast bfloat16] [--tools ...] [--models ...] [--channels-last]

"fxquant" is prepared and calibrated. "quantize" is the model that `quantize` returns, and "frozen" has frozen BNs.
"""

import argparse
import copy
import statistics
import time
import warnings

import qat_peers
import timm
import torch
import torch.nn.functional as F
import torchvision

import fxquant

# The batch and the size of an example: on a CPU, and on a GPU.
CONVOLUTIONAL = {
    "mobilenet_v2": ((32, 64), (128, 224)),
    "resnet18": ((16, 224), (128, 224)),
    "mobilenet_v3_small": ((32, 128), (256, 224)),
    "efficientnet_b0": ((16, 128), (128, 224)),
    "regnet_y_400mf": ((16, 128), (128, 224)),
    "densenet121": ((8, 128), (64, 224)),
    "shufflenet_v2_x1_0": ((32, 128), (256, 224)),
    "googlenet": ((8, 128), (128, 224)),
    "squeezenet1_1": ((16, 160), (256, 224)),
    "convnext_atto": ((16, 128), (128, 224)),
}
TRANSFORMERS = {
    "deit_tiny_patch16_224": ((8, 224), (256, 224)),
    "swin_tiny_patch4_window7_224": ((2, 224), (64, 224)),
    "bert": ((8, 128), (64, 512)),
}
CASES = CONVOLUTIONAL | TRANSFORMERS | {"resnet50": ((8, 160), (128, 224))}
GROUPS = {"convolutional": list(CONVOLUTIONAL), "transformers": list(TRANSFORMERS)}


def build(name, device, batch=None):
    """Return an untrained model whose BN statistics fit the input, that input, and labels."""
    torch.manual_seed(0)
    usual, size = CASES[name][device.type == "cuda"]
    batch = batch or usual
    x = torch.randn(batch, 3, size, size)
    if name == "bert":  # Of MiniLM's size.
        import transformers

        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536, "num_labels": 1000}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
        x = torch.randint(30000, (batch, size))
    elif name in torchvision.models.list_models():
        options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
        model = torchvision.models.get_model(name, **options)
    else:
        model = timm.create_model(name)
    torch.optim.swa_utils.update_bn([x := x.to(device)], model.to(device))
    return model, x, torch.randint(1000, (batch,), device=device)


def calibrated(model, x, config=None):
    return fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt", config), [x], progress=False)


OURS = {
    "fxquant": calibrated,
    "quantize": lambda model, x: fxquant.quantize(model.eval(), x[:16].split(4), progress=False),
    "frozen": lambda model, x: calibrated(model, x, {"batch_norm": "frozen"}),
}


def timed(function, device):
    start = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


class Job:
    def __init__(self, model, x, labels, autocast=None):
        self.model, self.x, self.labels, self.autocast = model, x, labels, autocast
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)

    def precision(self):
        return torch.autocast(self.x.device.type, self.autocast, enabled=self.autocast is not None)

    def loss(self):
        with self.precision():
            y = self.model(self.x)
            return F.cross_entropy(getattr(y, "logits", y), self.labels)

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    @torch.no_grad()
    def evaluate(self):
        with self.precision():
            self.model(self.x)

    def saved_bytes(self):
        """Return the bytes that are saved for the backward pass, other than parameters."""
        saved, own = {}, {each.untyped_storage().data_ptr() for each in self.model.parameters()}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss()
        return sum(size for address, size in saved.items() if address not in own)

    def costs(self):
        """Return the saved bytes, the most memory that a step adds, and on a GPU its launches and their time."""
        saved = self.saved_bytes()
        self.optimizer.zero_grad()
        if self.x.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                timed(self.step, self.x.device)
            events = [each for each in profile.profiler.kineto_results.events() if each.device_type().name == "CUDA"]
            self.launches = [(each.name(), each.duration_ns()) for each in events if not each.is_user_annotation()]
            busy = sum(duration for _, duration in self.launches)
            return saved, torch.cuda.max_memory_allocated() - before, len(self.launches), busy
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
        changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
        return saved, torch.tensor(changes).cumsum(0).max().item()


def time_ratios(jobs, action, rounds):
    """Return float's median seconds, and each tool's median ratio to the float run of the same round."""
    for job in jobs.values():
        qat_peers.set_mode(job.model, action is Job.step)
    times = [
        {tool: timed(lambda j=job: action(j), job.x.device) for tool, job in jobs.items()} for _ in range(2 + rounds)
    ]
    ratios = {tool: statistics.median(each[tool] / each["float"] for each in times[2:]) for tool in jobs}
    return statistics.median(each["float"] for each in times[2:]), ratios


def calibration_cost(model, x):
    """Calibrating on 32 batches, over float passes on them."""
    prepared, batches = fxquant.prepare_by_platform(model.eval(), "tensorrt"), [x.roll(n, -1) for n in range(32)]
    with torch.no_grad():
        exact = timed(lambda: [model(each) for each in batches], x.device)
    return timed(lambda: fxquant.calibrate(prepared, batches, progress=False), x.device) / exact


def compare(name, args, autocast):
    model, x, labels = build(name, args.device)
    layout = torch.channels_last if args.channels_last and x.dim() == 4 else torch.preserve_format
    tools, x, jobs = {"float": lambda model, x: model} | OURS | qat_peers.PEERS, x.to(memory_format=layout), {}
    for tool in ("float", "fxquant", *args.tools):
        try:
            job = Job(tools[tool](copy.deepcopy(model).to(memory_format=layout), x).train(), x, labels, autocast)
            job.step()
            jobs[tool] = job
        except Exception as error:
            if tool not in qat_peers.PEERS:
                raise
            print(f"{tool} fails on {name}: {str(error).splitlines()[0][:120]}")
    seconds, steps = time_ratios(jobs, Job.step, args.rounds)
    costs = {tool: job.costs() for tool, job in jobs.items()}
    evaluations = time_ratios(jobs, Job.evaluate, args.rounds)[1]
    size, columns = "x".join(map(str, x.shape)), "step, evaluation, saved, peak" + ", launches, busy" * x.is_cuda
    print(f"\n{name} {size} {autocast or torch.float32}, float step {1000 * seconds:.0f} ms: {columns}")
    for tool in list(jobs)[1:]:
        ratios = steps[tool], evaluations[tool], *(a / b for a, b in zip(costs[tool], costs["float"], strict=True))
        print(f"| {tool} | {' | '.join(f'{each:.2f}' for each in ratios)} |", flush=True)
    if args.calibration:
        print(f"Calibration takes {calibration_cost(model, x):.2f} float passes.")
    return jobs


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tools", nargs="*", default=list(qat_peers.PEERS), choices=[*OURS, *qat_peers.PEERS])
    parser.add_argument("--models", nargs="+", default=list(CASES)[:2], choices=[*CASES, *GROUPS])
    parser.add_argument("--autocast", nargs="+", default=["off"], choices=["off", "bfloat16", "float16"])
    parser.add_argument("--channels-last", action="store_true", help="put every tool's model in that layout by hand")
    parser.add_argument("--kernels", default="compiled", choices=["compiled", "eager"])
    parser.add_argument("--calibration", action="store_true", help="time calibration too")
    return parser.parse_args()


def main():
    args = parse_arguments()
    warnings.simplefilter("ignore")
    fxquant.set_kernel_mode(args.kernels)
    for name in (name for each in args.models for name in GROUPS.get(each, [each])):
        for autocast in args.autocast:
            compare(name, args, getattr(torch, autocast, None))


if __name__ == "__main__":
    main()
