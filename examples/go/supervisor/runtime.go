package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net"

	"sandbox-coordinator/examples/go/replica"
	pb "sandbox-coordinator/examples/go/sidecarpb"
)

// A runtime is a connection to a sandbox's runtime, with one line of JSON each way for each call.
// It is nil in a pool that waives receipts.
type runtime struct {
	encoder *json.Encoder
	decoder *json.Decoder
}

type fields map[string]any

type reply struct {
	Challenge, Receipt, Refused string
}

// attach shuts out every older owner, and thaws the runtime. The connection closes with ctx.
func attach(ctx context.Context, session *replica.Session) (*runtime, error) {
	info := session.Info
	if info.GetGrant() == "" {
		_, err := session.Activate("")
		return nil, err
	}
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, "tcp", cmp.Or(*runtimes, info.GetRuntimeAddress()))
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	r := &runtime{json.NewEncoder(conn), json.NewDecoder(conn)}

	hello, err := r.call(fields{"call": "hello", "grant": info.GetGrant(), "runtime_key": info.GetRuntimeKey()})
	if err != nil {
		return nil, err
	}
	grant, proof, err := session.Prove(hello.Challenge)
	if err != nil {
		return nil, err
	}
	accepted, err := r.call(fields{"call": "accept", "grant": grant, "proof": proof})
	if err != nil {
		return nil, err
	}
	activation, err := session.Activate(accepted.Receipt)
	if err != nil {
		return nil, err
	}
	_, err = r.call(fields{"call": "activate", "activation": activation})
	return r, err
}

func (r *runtime) act(at int64, terms *pb.Terms) error {
	if r == nil {
		return nil
	}
	_, err := r.call(fields{
		"call": "act", "at_ns": at,
		"policy_revision": terms.GetPolicyRevision(), "auth_epoch": terms.GetAuthEpoch(),
	})
	return err
}

func (r *runtime) call(request fields) (answer reply, err error) {
	if err = r.encoder.Encode(request); err == nil {
		err = r.decoder.Decode(&answer)
	}
	if err != nil {
		return answer, fmt.Errorf("lost the runtime: %w", err)
	}
	if answer.Refused != "" {
		return answer, fmt.Errorf("the runtime refused: %s", answer.Refused)
	}
	return answer, nil
}
