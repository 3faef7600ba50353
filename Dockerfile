# PyPI's torch for Linux carries its own CUDA libraries, so one image serves CPU and GPU (docker run --gpus all).
FROM python:3.14-slim

# trainer.compile=true needs a C and a C++ compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY conf /src/conf
COPY mada /src/mada
RUN pip install --no-cache-dir "/src[onnx]" && rm -rf /src

# Any user id can write to this home, so `docker run --user "$(id -u)"` works too.
RUN useradd --create-home --uid 1000 mada && chmod 1777 /home/mada
ENV HOME=/home/mada USER=mada
USER mada
WORKDIR /home/mada
ENTRYPOINT ["mada"]
CMD ["train"]
