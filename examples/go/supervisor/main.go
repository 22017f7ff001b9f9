// Supervisor is a small supervisor that runs beside `coordinator replica sidecar`. For each sandbox
// that it owns it attaches to the runtime, and then acts at a steady pace for as long as it may.
//
// It speaks the protocol of the test runtime of `coordinator chaos run --supervisor`.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"sandbox-coordinator/examples/go/replica"
	pb "sandbox-coordinator/examples/go/sidecarpb"
)

var (
	socket   = flag.String("socket", os.Getenv("SIDECAR_SOCKET"), "the sidecar's socket")
	runtimes = flag.String("runtime", os.Getenv("TEST_RUNTIME"), "dial this in place of each sandbox's runtime address")
	every    = flag.Duration("every", 200*time.Millisecond, "how often to act for each sandbox")
)

func main() {
	flag.Parse()
	if *socket == "" {
		log.Fatal("give -socket, or set SIDECAR_SOCKET")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // The first signal drains, and a second ends the process.
	for {
		err := replica.Serve(ctx, *socket, supervise)
		if err == nil || ctx.Err() != nil {
			return
		}
		if !replica.Temporary(err) {
			log.Fatal(err)
		}
		log.Printf("joining again: %v", err)
		time.Sleep(200 * time.Millisecond)
	}
}

func supervise(ctx context.Context, session *replica.Session) error {
	if err := enforce(session.Info.GetTerms()); err != nil {
		return err
	}
	runtime, err := attach(ctx, session)
	if err != nil {
		return err
	}
	log.Printf("serving %q at epoch %d", session.Info.GetSandbox(), session.Info.GetEpoch())
	ticker := time.NewTicker(*every)
	defer ticker.Stop()
	for {
		if err := act(session, runtime); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case terms := <-session.Revisions():
			if err := enforce(terms); err != nil {
				return err
			}
			session.Acknowledge(terms)
		case <-ticker.C:
		}
	}
}

// act does one piece of work, such as forwarding a request, if the session allows it.
func act(session *replica.Session, runtime *runtime) error {
	defer session.Busy()()
	at := replica.Now()
	terms, err := session.Check()
	if err != nil {
		return nil // It may pass again, after a revision or a new deadline.
	}
	return runtime.act(at, terms)
}

// enforce stands for the parsing of a policy. The test sends this one that cannot be enforced.
func enforce(terms *pb.Terms) error {
	if string(terms.GetPolicy()) == "not a policy" {
		return &replica.RejectedError{Terms: terms, Why: "it cannot be parsed"}
	}
	return nil
}
