import type { DaemonJob } from "./job.ts";

/** The latest finished jobs. Walks and skips are counted apart, so a storm of skips evicts no walk's result. */
export class History {
  readonly #walks = new Map<string, DaemonJob>();
  readonly #skips = new Map<string, DaemonJob>();

  constructor(private readonly capacity: number) {}

  add(job: DaemonJob): void {
    const shelf = job.walked ? this.#walks : this.#skips;
    shelf.set(job.id, job);
    for (const oldest of shelf.keys()) {
      if (shelf.size <= this.capacity) break;
      shelf.delete(oldest);
    }
  }

  get(id: string): DaemonJob | undefined {
    return this.#walks.get(id) ?? this.#skips.get(id);
  }

  all(): DaemonJob[] {
    return [...this.#walks.values(), ...this.#skips.values()];
  }
}
