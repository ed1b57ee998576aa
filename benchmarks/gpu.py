"""samestep on CUDA, against the fastest settings of each peer. It needs no network."""

from benchmarks import multi30k, runs, throughput
from benchmarks.measure import ROOT, cold, scratch
from benchmarks.random_models import save_random_model
from benchmarks.release import SST2, check_out_release
from benchmarks.runs import verdict
from benchmarks.throughput import Size

AUTO = ["trainer.cuda_graphs=auto", "trainer.compile=auto"]
BASELINE = ["--device=cuda", "--bf16", "--compile"]
PUBLISHED_LOSS = 1.4697
# nanoGPT's GPU recipe, which gave that loss as the best of its estimates.
RECIPE = ["--layers=6", "--heads=6", "--width=384", "--context=256", "--batch=64", "--dropout=0.2"]
RECIPE += ["--steps=5000", "--estimate-batches=200", f"--stop-at={PUBLISHED_LOSS}"]
# samestep's runs are long enough for `trainer.compile=auto` to compile, as the baseline's is.
SMALL = Size(6, 384, 256, 64, steps=8000)
GPT2 = Size(12, 768, 1024, 16, vocab=50_304, steps=1000)
BASELINE_STEPS = 200
FINE_TUNING_STEPS = 1000


def main() -> None:
    compare_throughput(SMALL, target=1.5)
    compare_throughput(GPT2, target=1.1)
    compare_time_to_loss()
    compare_fine_tuning()
    compare_translation()


def compare_throughput(size: Size, target: float) -> None:
    print(f"  {size}")
    result = throughput.ours(size, *AUTO)
    baseline = throughput.theirs(size._replace(steps=BASELINE_STEPS), result, *BASELINE)
    is_met = result.tokens_per_second >= target * baseline.tokens_per_second
    tflops = size.operations() * result.tokens_per_second / 1e12
    print(f"    {tflops:,.0f} TFLOPS; {target}x: {verdict(is_met)}")


def compare_time_to_loss() -> None:
    """The baseline's clock stops at its best estimate, even if that is short of the target."""
    baseline = runs.nanogpt(runs.shakespeare(), *BASELINE, *RECIPE)
    seconds, loss = min(baseline.summary["valid"]["estimates"], key=lambda estimate: estimate[1])
    result = runs.samestep(runs.shakespeare(), "experiment=shakespeare", *AUTO)
    is_met = result.loss <= PUBLISHED_LOSS and seconds >= 5 * result.seconds
    print(
        f"  Shakespeare to {PUBLISHED_LOSS}, as whole processes\n"
        f"    baseline {seconds:6.1f} s  loss {loss:.4f}  "
        f"its first steps end after {baseline.curve[0][0]:.1f} s\n"
        f"    samestep {result.seconds:6.1f} s  loss {result.loss:.4f}  "
        f"{result.summary['train_seconds']:.1f} s of training  "
        f"{seconds / result.seconds:.1f}x; 5x: {verdict(is_met)}"
    )


def compare_fine_tuning() -> None:
    """Both clocks cover all training steps, so samestep's includes capturing its graphs."""
    sst2, steps = runs.data_file("glue/SST-2/train.tsv").parent, FINE_TUNING_STEPS
    with scratch() as directory:
        model = save_random_model("BERT-base", directory)
        result = runs.samestep(
            sst2, *SST2, *AUTO, f"model.name={model}", f"trainer.max_steps={steps}"
        )
        script = ROOT / "benchmarks/hf_trainer.py"
        peer_seconds = cold(script, sst2, model, 3.5e-5, 0, "fast", "cuda", steps).figures[
            "seconds"
        ]
    seconds = result.summary["train_seconds"]
    print(
        f"  BERT-base on SST-2, {steps:,} steps of 32\n"
        f"    Trainer {peer_seconds:.1f} s  samestep {seconds:.1f} s  "
        f"{peer_seconds / seconds:.1f}x; 3x: {verdict(peer_seconds >= 3 * seconds)}"
    )


def compare_translation() -> None:
    arguments = [multi30k.folder(), *multi30k.NAMED, "trainer.eval_every=0"]
    with check_out_release() as release:
        results = [runs.samestep(*arguments, *AUTO), runs.samestep(*arguments, checkout=release)]
    print(f"  Multi30k, {results[0].summary['steps']:,} steps")
    for name, result in zip(("samestep", "0.7.0"), results, strict=True):
        print(
            f"    {name:<9}{result.summary['train_seconds']:6.1f} s of training  "
            f"{result.tokens_per_second:9,.0f} tokens/s in its second half  "
            f"valid BLEU {result.summary['valid']['bleu']:.1f}"
        )
    ratio = results[1].summary["train_seconds"] / results[0].summary["train_seconds"]
    print(f"    {ratio:.1f}x; 4x: {verdict(ratio >= 4)}")
