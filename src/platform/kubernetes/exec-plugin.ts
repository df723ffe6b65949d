// A kubeconfig's credential plugin, as on EKS and GKE. Its output is a secret, and is never shown.
import { spawn } from "node:child_process";
import * as z from "zod/mini";
import { quote } from "../util/escape.ts";
import type { Credential, ExecConfig } from "./access.ts";
import { SharedCall } from "./shared-call.ts";
import { codeOf, PodUnreadable } from "./unreadable.ts";

const runLimitMs = 15_000;
const maxOutputBytes = 1 << 20;
const renewEarlyMs = 30_000;

const text = z.nullish(z.string());
const answerSchema = z.object({
  status: z.object({
    token: text,
    clientCertificateData: text,
    clientKeyData: text,
    expirationTimestamp: text,
  }),
});

export class ExecPlugin {
  readonly #config: ExecConfig;
  readonly #env: NodeJS.ProcessEnv;
  readonly #run: SharedCall<Credential>;
  #held?: { credential: Credential; renewAt: number };

  constructor(config: ExecConfig, env: NodeJS.ProcessEnv) {
    const { apiVersion, cluster } = config;
    const info = { apiVersion, kind: "ExecCredential", spec: { interactive: false, cluster } };
    this.#config = config;
    this.#env = { ...env, ...config.env, KUBERNETES_EXEC_INFO: JSON.stringify(info) };
    this.#run = new SharedCall(
      async (signal) => this.#hold(await this.#output(signal)),
      runLimitMs,
      () => this.#failure("did not answer in time"),
    );
  }

  async credential(signal: AbortSignal): Promise<Credential> {
    return this.#held && Date.now() < this.#held.renewAt ? this.#held.credential : this.#run.join(signal);
  }

  /** For a credential that the API server turned down. A newer one stays. */
  forget(credential: Credential): void {
    if (this.#held?.credential === credential) this.#held = undefined;
  }

  close(): void {
    this.#run.abort();
  }

  #failure(what: string): PodUnreadable {
    return new PodUnreadable(`the kubeconfig's credential plugin ${quote(this.#config.command)} ${what}`);
  }

  #hold(output: string): Credential {
    let status: z.infer<typeof answerSchema>["status"];
    try {
      status = z.parse(answerSchema, JSON.parse(output)).status;
    } catch {
      throw this.#failure("printed no ExecCredential");
    }
    const credential = {
      token: status.token || undefined,
      cert: status.clientCertificateData || undefined,
      key: status.clientKeyData || undefined,
    };
    if (!credential.token && !credential.cert) throw this.#failure("gave neither a token nor a certificate");
    const expiry = status.expirationTimestamp ? Date.parse(status.expirationTimestamp) : Infinity;
    this.#held = { credential, renewAt: expiry - Math.min(renewEarlyMs, Math.abs(expiry - Date.now()) / 2) };
    return credential;
  }

  #output(signal: AbortSignal): Promise<string> {
    const { command, args } = this.#config;
    return new Promise((resolve, reject) => {
      // A group of its own, since a plugin is often a script whose child is what hangs.
      const child = spawn(command, args, {
        env: this.#env,
        stdio: ["ignore", "pipe", "ignore"],
        detached: true,
      });
      const kill = (): void => {
        child.stdout?.destroy();
        try {
          if (child.pid) process.kill(-child.pid, "SIGKILL");
        } catch {
          // It has just ended.
        }
      };
      signal.addEventListener("abort", kill);
      child.on("error", (error) => reject(this.#failure(`cannot be run (${codeOf(error)})`)));
      let output = "";
      child.stdout?.setEncoding("utf8").on("data", (chunk: string) => {
        output += chunk;
        if (output.length > maxOutputBytes) reject(this.#failure("printed more than 1 MiB"));
      });
      child.on("close", (code, killedBy) => {
        signal.removeEventListener("abort", kill);
        if (code === 0) resolve(output);
        else reject(this.#failure(`ended with ${killedBy ?? `status ${code}`}`));
      });
    });
  }
}
