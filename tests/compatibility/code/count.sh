#!/bin/sh
# A user's own script that knows nothing of Paceline. Its first attempt sleeps until it is paused.
mkdir -p runs
if [ ! -f runs/count ]; then
    echo first > runs/count
    echo "loss 2"
    exec sleep 600
fi
echo second >> runs/count
echo "loss 1"
