// Stands in for prom-client, which would take a third of a history's time. The oracle reads no metric.
import { current } from "../edges/current.ts";

class Metric {
  readonly #name: string;

  constructor({ name = "" } = {}) {
    this.#name = name;
  }

  inc(labels: object, value = 1): void {
    current.onMetric?.(this.#name, labels, value);
  }

  observe(labels: object, value: number): void {
    current.onMetric?.(this.#name, labels, value);
  }

  set(): void {}
  zero(): void {}
}

export { Metric as Counter, Metric as Gauge, Metric as Histogram, Metric as Registry };
