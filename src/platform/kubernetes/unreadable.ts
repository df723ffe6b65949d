/** The pod, or another object that its volume depends on, could not be read. The message holds no credential. */
export class PodUnreadable extends Error {
  override readonly name = "PodUnreadable";

  constructor(
    message: string,
    /** The API server's HTTP status, if it answered. */
    readonly status?: number,
  ) {
    super(message);
  }
}

/** The config names no kubeconfig, and the node has none in a known place. */
export class NoKubeconfig extends PodUnreadable {}

/** The API server has answered, and lists no such pod among this node's unfinished ones. */
export class NoSuchPod extends PodUnreadable {}

/** An answer was too large to read, so fewer objects must be asked for at a time. */
export class AnswerTooLarge extends PodUnreadable {}

/** Whether asking again would not help: the API server itself said no, or there is no way to it. */
export const isDenied = (error: unknown): error is PodUnreadable =>
  error instanceof NoKubeconfig ||
  (error instanceof PodUnreadable && (error.status === 403 || error.status === 404));

/** Never the message: a parser's quotes the kubeconfig, or a credential plugin's output. */
export function codeOf(error: unknown): string {
  const { code, name } = (error ?? {}) as { code?: unknown; name?: unknown };
  return String([code, name].find((word) => typeof word === "string" && /^\w+$/.test(word)) ?? "unknown");
}
