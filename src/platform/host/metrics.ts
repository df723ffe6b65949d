import { Counter, Gauge, Histogram, Registry } from "prom-client";

type Labels = Record<string, string>;

/** Each label, with those of its values that are known beforehand. */
type Dimensions = Record<string, readonly string[]>;

/** A series whose value is undefined is left out. */
export type Sample = [labels: Labels, value: number | undefined];

const combinationsOf = (dimensions: Dimensions): Labels[] =>
  Object.entries(dimensions).reduce<Labels[]>(
    (all, [label, values]) => all.flatMap((labels) => values.map((value) => ({ ...labels, [label]: value }))),
    [{}],
  );

/** Every series that is known beforehand starts at zero, since increase() would otherwise miss its first event. */
export class MetricRegistry extends Registry {
  counter(name: string, help: string, dimensions: Dimensions = {}): Counter {
    const counter = new Counter({ name, help, labelNames: Object.keys(dimensions), registers: [this] });
    for (const labels of combinationsOf(dimensions)) counter.inc(labels, 0);
    return counter;
  }

  histogram(name: string, help: string, dimensions: Dimensions, buckets: number[]): Histogram {
    const labelNames = Object.keys(dimensions);
    const histogram = new Histogram({ name, help, labelNames, buckets, registers: [this] });
    for (const labels of combinationsOf(dimensions)) histogram.zero(labels);
    return histogram;
  }

  /** A counter that is kept elsewhere, and read at each scrape. */
  total(name: string, help: string, read: () => number): void {
    const collect = (): void => {
      counter.reset();
      counter.inc(read());
    };
    const counter = new Counter({ name, help, collect, registers: [this] });
  }

  /** A gauge that is read at each scrape. */
  gauge(name: string, help: string, read: () => number): void {
    this.gauges(name, help, [], () => [[{}, read()]]);
  }

  /** The same with labels. A series lasts only while `read` gives it. */
  gauges(name: string, help: string, labelNames: string[], read: () => Sample[] | Promise<Sample[]>): void {
    const collect = async (): Promise<void> => {
      const samples = await read();
      gauge.reset();
      for (const [labels, value] of samples) if (value !== undefined) gauge.set(labels, value);
    };
    const gauge = new Gauge({ name, help, labelNames, collect, registers: [this] });
  }
}
