// Stands in for the transport in src/platform/kubernetes/client.ts. The cache of pods above it is the real one.
import { timeUp, untilAborted } from "../../../src/platform/kubernetes/shared-call.ts";
import { PodUnreadable } from "../../../src/platform/kubernetes/unreadable.ts";
import { current } from "../edges/current.ts";

export * from "../../../src/platform/kubernetes/client.ts";

function refuseIfDown(): void {
  if (current.api.health === "down")
    throw new PodUnreadable("the request to the API server failed (ECONNREFUSED)");
}

export class ApiClient {
  request({ path, body }, signal: AbortSignal) {
    const { api, clock } = current;
    const answer = () => {
      refuseIfDown();
      const object = api.get(path, body);
      if (!object) throw new PodUnreadable("the API server answered 404", 404);
      return object;
    };
    return untilAborted(clock.call(answer, api.delayOf(path)), signal);
  }

  async watch({ path }, onEvent, signal: AbortSignal): Promise<void> {
    await untilAborted(current.clock.call(refuseIfDown), signal);
    const end = current.api.watch(Number(/resourceVersion=(\d+)/.exec(path)[1]), onEvent);
    await new Promise((_, reject) => {
      const stop = (): void => {
        end();
        reject(timeUp());
      };
      if (signal.aborted) stop();
      signal.addEventListener("abort", stop);
    });
  }

  close(): void {}
}
