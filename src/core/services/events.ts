type EventListener = (type: string, data: object) => void;

/** What happens in the daemon, for `GET /v1/events`. Nothing is stored: a listener hears only what follows. */
export class Events {
  readonly #listeners = new Set<EventListener>();

  publish(type: string, data: object): void {
    for (const listener of this.#listeners) listener(type, data);
  }

  /** Returns the function that ends the subscription. */
  subscribe(listener: EventListener): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  get listeners(): number {
    return this.#listeners.size;
  }
}
