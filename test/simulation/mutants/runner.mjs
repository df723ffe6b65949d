// A test runner for Stryker. Starting the simulation costs as much as hundreds of histories, so one thread plays them
// for one mutant after another. It is a thread because the simulation replaces the timers.
import { once } from "node:events";
import { Worker } from "node:worker_threads";

class Runner {
  #worker;

  /** Stryker then starts a new runner for each mutant that takes effect while the modules load. */
  capabilities() {
    return { reloadEnvironment: false };
  }

  dryRun() {
    return this.#ask(undefined, {});
  }

  mutantRun(options) {
    const isStatic = options.mutantActivation === "static";
    return this.#ask(options, isStatic ? { __STRYKER_ACTIVE_MUTANT__: options.activeMutant.id } : {});
  }

  async dispose() {
    await this.#worker?.terminate();
  }

  async #ask(options, env) {
    this.#worker ??= new Worker("./build/simulation/mutants.mjs", {
      env: { ...process.env, ...env },
      resourceLimits: { maxYoungGenerationSizeMb: 192 },
    });
    this.#worker.postMessage(options);
    const [answer] = await once(this.#worker, "message");
    return answer;
  }
}

export const strykerPlugins = [{ kind: "TestRunner", name: "simulation", injectableClass: Runner }];
