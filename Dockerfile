FROM python:3.12.11-slim-bookworm

# torch.compile builds its kernels with a C++ compiler, on a GPU too. git is for jobs' packages, the fonts
# are for labels in plots, and the rest are the sandbox.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ git bubblewrap iproute2 passt \
    fonts-noto-core fonts-wqy-microhei && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home paceline && install -d -o paceline /var/lib/paceline

# torch has a layer of its own: it is most of the image, and it rarely changes.
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[cuda]'
# A step that is compiled for a GPU needs CUDA's headers, which that extra brings.
ENV CUDA_HOME=/opt/cuda
RUN ln --symbolic /usr/local/lib/python3.*/site-packages/nvidia/cu13 $CUDA_HOME && test -d $CUDA_HOME/include

USER paceline
WORKDIR /var/lib/paceline
ENV PACELINE_HOME=/var/lib/paceline
EXPOSE 8470
CMD ["paceline", "up", "--host", "0.0.0.0"]
