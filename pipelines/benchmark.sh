# Sourced by the launch scripts. Turns "BENCHMARK DATA OUT [OPTION...]" into the array `train`.
if [ $# -lt 3 ]; then
  echo "Usage: $0 visda|domainnet DATA_FOLDER RUN_FOLDER [more options of fastuda train]" >&2
  exit 2
fi
case $1 in
  visda) data=(--source "$2/train" --target "$2/validation") ;;
  domainnet)
    from=${SOURCE:-real} to=${TARGET:-clipart}
    data=(--source "$2/${from}_train.txt" --target "$2/${to}_train.txt" --test "$2/${to}_test.txt") ;;
  *) echo "Unknown benchmark '$1'. Choose visda or domainnet." >&2; exit 2 ;;
esac
train=(-m fastuda train --recipe "$1" "${data[@]}" --out "$3" --resume)
options=("${@:4}")

# The papers' batch of 32 starves many GPUs, so each gets 32 images a view. With n GPUs the rate rises by the square
# root of n and the steps fall by it. The accuracy of this recipe is unmeasured.
use_large_batch() {
  read -r scale steps < <(LC_ALL=C awk -v n="$1" 'BEGIN { printf "%.2f %d\n", sqrt(n), 10000 / sqrt(n) }')
  train+=(--batch-size $((32 * $1)) --steps "$steps" --set "optimizer.lr_scale=$scale")
  echo "Large-batch recipe for $1 GPUs. Its accuracy is unmeasured." >&2
}
