import { sendDatagram } from "../native/service.ts";

interface Logger {
  warn(fields: object, message: string): void;
}

/** Speaks sd_notify(3). Outside systemd it does nothing. */
export class ServiceManager {
  readonly #log: Logger;

  constructor(log: Logger) {
    this.#log = log;
  }

  /** The watchdog is fed from the event loop, so systemd restarts a daemon that could no longer answer. */
  ready(): void {
    this.#notify("READY=1");
    const { WATCHDOG_USEC, WATCHDOG_PID = process.pid } = process.env;
    const milliseconds = Number(WATCHDOG_USEC) / 1000;
    if (milliseconds > 0 && Number(WATCHDOG_PID) === process.pid) {
      setInterval(() => this.#notify("WATCHDOG=1"), Math.min(milliseconds / 4, 60_000)).unref();
    }
  }

  stopping(): void {
    this.#notify("STOPPING=1");
  }

  #notify(state: string): void {
    const socket = process.env.NOTIFY_SOCKET;
    try {
      if (socket) sendDatagram(socket, state);
    } catch (error) {
      this.#log.warn({ err: error, state }, "cannot notify systemd");
    }
  }
}
