// Whether a proxy offers to set groups for its driver, or stands aside so that kubelet walks. It does no I/O, and
// is told the time.
//
//               some hindrance has lasted 30 s
//     serving ----------------------------------> aside
//             <----------------------------------
//               there has been none for 5 s (twice as long after each relapse, up to a minute)

/** Something that keeps a pod waiting, and that would not under kubelet alone. */
export interface Hindrance {
  cause: "unreadable-pods" | "refused-publish" | "mounts-out-of-sight";
  message: string;
  /** When it began, if that was before it was reported. */
  since?: number;
}

/** How long each cause may last. No retry brings a mount into sight, so nothing is gained by waiting for one. */
const patienceMs: Record<Hindrance["cause"], number> = {
  "unreadable-pods": 30_000,
  "refused-publish": 30_000,
  "mounts-out-of-sight": 0,
};
const calmMs = { least: 5000, most: 60_000 };
const relapseMs = 300_000;
/** kubelet doubles its pause after each failed publish, from half a second up to 122 s. */
const retryMs = { slack: 5000, most: 150_000 };

interface Episode {
  hindrance: Hindrance;
  since: number;
  lastAt: number;
}

export class Standing {
  readonly #now: () => number;
  /** By target: the publishes that were turned away, and have not got through since. */
  readonly #refusals = new Map<string, Episode>();
  #lasting: Episode | undefined;
  #reason: Hindrance | undefined;
  #hinderedAt = Number.NEGATIVE_INFINITY;
  #returnedAt = Number.NEGATIVE_INFINITY;
  #calmMs = calmMs.least;

  /** `now` is a clock in milliseconds that never steps. */
  constructor(now: () => number) {
    this.#now = now;
  }

  /** Why the proxy stands aside. Undefined while it serves. */
  get reason(): Hindrance | undefined {
    return this.#reason;
  }

  /** What hinders pods now, whether or not it has lasted long enough. */
  get hindrances(): Hindrance[] {
    return this.#current().map(({ hindrance }) => hindrance);
  }

  /** A publish of `target` was turned away for a reason of volready's own. */
  refused(target: string, hindrance: Hindrance): void {
    const since = this.#refusals.get(target)?.since ?? hindrance.since ?? this.#now();
    this.#refusals.set(target, { hindrance, since, lastAt: this.#now() });
    this.#decide();
  }

  /** The pod of `target` no longer waits on volready: its publish got through, or it was unpublished. */
  passed(target: string): void {
    this.#refusals.delete(target);
  }

  /** Call it about every second, with whatever hinders all of the driver's pods. */
  tick(hindrance?: Hindrance): void {
    const now = this.#now();
    this.#lasting = hindrance && { hindrance, since: this.#lasting?.since ?? now, lastAt: now };
    for (const [target, { lastAt }] of this.#refusals) if (now - lastAt > retryMs.most) this.passed(target);
    this.#decide();
  }

  /** A refusal counts until kubelet's next try is overdue. The longer it has been trying, the longer it pauses. */
  #current(): Episode[] {
    const isRetried = ({ since, lastAt }: Episode) =>
      this.#now() - lastAt <= 1.5 * (lastAt - since) + retryMs.slack;
    return [...(this.#lasting ? [this.#lasting] : []), ...[...this.#refusals.values()].filter(isRetried)];
  }

  #decide(): void {
    const now = this.#now();
    const episodes = this.#current();
    const overdue = episodes.find(({ hindrance, since }) => now - since >= patienceMs[hindrance.cause]);
    if (episodes.length > 0) this.#hinderedAt = now;
    if (overdue) {
      const isRelapse = now - this.#returnedAt < relapseMs;
      if (!this.#reason) this.#calmMs = isRelapse ? Math.min(2 * this.#calmMs, calmMs.most) : calmMs.least;
      this.#reason = overdue.hindrance;
    } else if (this.#reason && now - this.#hinderedAt >= this.#calmMs) {
      this.#reason = undefined;
      this.#returnedAt = now;
    }
  }
}
