export const maxBodyBytes = 256 * 1024;

/** A request must arrive in full this fast. Its answer may take any time. */
export const receiveSeconds = 5;

export const httpTimeouts = {
  headersTimeout: receiveSeconds * 1000,
  requestTimeout: receiveSeconds * 1000,
  keepAliveTimeout: 30_000,
  connectionsCheckingInterval: 1000,
};

/** An event listener that falls this far behind is dropped. */
export const maxEventBacklogBytes = 1024 * 1024;
