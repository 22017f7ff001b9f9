// Package replica is a client of `coordinator replica sidecar`. It runs a handler for each sandbox
// that the replica owns, and tells that handler, with no I/O, whether it may still act.
package replica

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	pb "sandbox-coordinator/examples/go/sidecarpb"
)

// Each request is at most about 16 KiB, and the sidecar takes 4 MiB.
const maxBatch = 128

// A Handler serves one session. Its context is cancelled when the session ends. Returning hands the
// session back, and the sandbox's status then shows the error's text, which must hold no secret.
type Handler func(ctx context.Context, session *Session) error

// Serve joins the pool through the sidecar at socket, and runs handler for each session. It waits
// for a sidecar that has not started yet.
//
// Cancelling ctx drains the replica, and Serve returns nil once its sessions have moved. When Serve
// returns, every session has ended, though handlers may still be cleaning up.
func Serve(ctx context.Context, socket string, handler Handler) error {
	path, err := filepath.Abs(socket)
	if err != nil {
		return err
	}
	retries := backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.5, MaxDelay: time.Second}
	conn, err := grpc.NewClient("unix://"+path,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retries, MinConnectTimeout: time.Minute}))
	if err != nil {
		return err
	}
	defer conn.Close()

	// The stream outlasts ctx, because a drain needs it.
	streaming, closeStream := context.WithCancel(context.WithoutCancel(ctx))
	defer closeStream()
	stopWaiting := context.AfterFunc(ctx, closeStream)
	stream, err := pb.NewSidecarClient(conn).Serve(streaming, grpc.WaitForReady(true))
	if !stopWaiting() {
		return nil
	}
	if err != nil {
		return fmt.Errorf("reaching the sidecar: %w", err)
	}

	r := &replica{handler: handler, sessions: map[uint64]*Session{}, wake: make(chan struct{}, 1)}
	defer r.deadline.Store(0)
	go r.write(streaming, stream)
	defer context.AfterFunc(ctx, func() {
		r.send(&pb.Request{Kind: &pb.Request_Drain{Drain: &pb.Drain{}}})
	})()
	for {
		batch, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for _, event := range batch.GetEvents() {
			r.apply(streaming, event)
		}
	}
}

// Temporary reports whether calling Serve again may succeed after it returned err.
func Temporary(err error) bool {
	switch status.Code(err) {
	case codes.FailedPrecondition, codes.InvalidArgument, codes.Unimplemented:
		return false
	}
	return true
}

type replica struct {
	handler  Handler
	deadline atomic.Int64
	wake     chan struct{}

	mu       sync.Mutex
	sessions map[uint64]*Session
	unsent   []*pb.Request
}

// apply never waits for a handler, so a slow one cannot delay an end.
func (r *replica) apply(ctx context.Context, event *pb.Event) {
	switch kind := event.GetKind().(type) {
	case *pb.Event_Deadline:
		r.deadline.Store(kind.Deadline.GetBootTimeNs())
		r.send(&pb.Request{Kind: &pb.Request_Alive{Alive: &pb.Alive{BootTimeNs: Now()}}})
	case *pb.Event_Started:
		session := newSession(ctx, r, event.GetSession(), kind.Started)
		r.mu.Lock()
		r.sessions[session.number] = session
		r.mu.Unlock()
		go func() { session.release(r.handler(session.ctx, session)) }()
	default:
		r.mu.Lock()
		session := r.sessions[event.GetSession()]
		r.mu.Unlock()
		if session != nil {
			session.apply(event)
		}
	}
}

func (r *replica) forget(number uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.sessions, number)
}

func (r *replica) send(request *pb.Request) {
	r.mu.Lock()
	r.unsent = append(r.unsent, request)
	r.mu.Unlock()
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

func (r *replica) write(ctx context.Context, stream pb.Sidecar_ServeClient) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.wake:
		}
		r.mu.Lock()
		unsent := r.unsent
		r.unsent = nil
		r.mu.Unlock()
		for batch := range slices.Chunk(unsent, maxBatch) {
			if stream.Send(&pb.Requests{Requests: batch}) != nil {
				return // Recv reports the cause.
			}
		}
	}
}
